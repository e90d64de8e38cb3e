//! The course of a command that destroys data: it shows what is there, asks, and then acts on just that.

use std::io::{self, BufRead, Read};

use anyhow::{Result, ensure};

use crate::output::{self, print_json, print_lines, printable};

const MAX_ANSWER_BYTES: u64 = 256;

#[derive(clap::Args)]
pub struct Confirmation {
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
    /// Print what was done as JSON
    #[arg(long, requires = "yes")]
    json: bool,
}

pub struct Dialogue<'a> {
    pub question: String,
    /// In any case.
    pub answer: &'a str,
    /// What is said after any other answer.
    pub refusal: &'a str,
    pub success: String,
}

impl Confirmation {
    /// `call` makes a dry run if it is given no generation, and otherwise acts if the service is still at
    /// that one. `describe` gives a dry run's generation and the lines that show it.
    pub fn run<R: serde::Serialize>(
        self,
        call: impl Fn(Option<u64>) -> Result<R>,
        describe: impl FnOnce(&R) -> (u64, Vec<String>),
        Dialogue { question, answer, refusal, success }: Dialogue<'_>,
    ) -> Result<()> {
        let (generation, lines) = describe(&call(None)?);
        if !self.json {
            print_lines(lines)?;
        }
        if !self.yes {
            eprint!("{}: ", printable(&question));
            let mut given = String::new();
            io::stdin().lock().take(MAX_ANSWER_BYTES).read_line(&mut given)?;
            if !given.ends_with('\n') {
                eprintln!();
            }
            ensure!(given.trim().eq_ignore_ascii_case(answer), "{refusal}, or pass --yes");
        }
        let done = output::waiting("working", || call(Some(generation)))?;
        if self.json { print_json(&done) } else { print_lines([success]) }
    }
}
