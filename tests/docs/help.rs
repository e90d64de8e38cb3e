//! The help of `forebay` and `forebayd`.

use std::fs;

use anyhow::{Context, Result, anyhow};
use clap::Command;

use crate::examples::parse_commands;
use crate::report;
use crate::tree::root;

fn unexplained(command: &Command, results: &mut Vec<Result<()>>) {
    for argument in command.get_arguments() {
        let fault = || format!("{}: {} has no help", command.get_name(), argument.get_id());
        results.push(argument.get_help().map(drop).with_context(fault));
    }
    command.get_subcommands().for_each(|command| unexplained(command, results));
}

#[test]
fn every_argument_has_help() {
    let mut results = Vec::new();
    forebay::programs().iter().for_each(|program| unexplained(program, &mut results));
    report(results, 100);
}

/// `words` lead to `command`.
fn check_examples(words: &str, command: &Command, results: &mut Vec<Result<()>>) {
    for inner in command.get_subcommands() {
        check_examples(&format!("{words} {}", inner.get_name()), inner, results);
    }
    if !command.has_subcommands() {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let example = help.lines().find_map(|line| line.strip_prefix("Example: "));
        results.push(match example.filter(|example| example.starts_with(words)) {
            Some(example) => parse_commands(example).context(example.to_owned()),
            None => Err(anyhow!("the help of `{words}` has no example")),
        });
    }
}

#[test]
fn the_help_of_every_command_has_an_example_that_parses() {
    let mut results = Vec::new();
    forebay::programs().iter().for_each(|program| check_examples(program.get_name(), program, &mut results));
    report(results, 20);
}

#[test]
fn operations_names_every_command_and_every_flag_of_the_service() {
    let page = fs::read_to_string(root().join("docs/operations.md")).unwrap();
    let [forebay, forebayd] = forebay::programs();
    let commands = forebay.get_subcommands().map(|command| command.get_name().to_owned());
    let flags = forebayd.get_arguments().map(|flag| format!("--{}", flag.get_long().unwrap()));
    let is_named =
        |word: &str| page.split('`').skip(1).step_by(2).any(|span| span.split(' ').any(|it| it == word));
    report(
        commands.chain(flags).map(|word| is_named(&word).then_some(()).context(format!("{word} is missing"))),
        30,
    );
}
