//! The help of `forebay` and `forebayd`.

use std::fs;

use clap::Command;

use crate::report;
use crate::tree::root;

fn unexplained(command: &Command, results: &mut Vec<Result<(), String>>) {
    for argument in command.get_arguments() {
        let fault = || format!("{}: {} has no help", command.get_name(), argument.get_id());
        results.push(argument.get_help().map(drop).ok_or_else(fault));
    }
    command.get_subcommands().for_each(|command| unexplained(command, results));
}

#[test]
fn every_argument_has_help() {
    let mut results = Vec::new();
    forebay::programs().iter().for_each(|program| unexplained(program, &mut results));
    report(results, 100);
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
        commands.chain(flags).map(|word| is_named(&word).then_some(()).ok_or(format!("{word} is missing"))),
        30,
    );
}
