//! The flags of a command that destroys data. It shows a dry run, asks, and then acts only if the service is still
//! at the dry run's generation.

use std::io::{self, BufRead, Read};

use anyhow::{Result, ensure};
use forebay_admin::describe::printable;

use crate::output::{print_json, print_lines};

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

impl Confirmation {
    /// Shows what a dry run has `found`, and fails with `refusal` unless the user gives `answer`, in any case.
    pub fn ask(&self, found: Vec<String>, question: &str, answer: &str, refusal: &str) -> Result<()> {
        if !self.json {
            print_lines(found)?;
        }
        if !self.yes {
            eprint!("{}: ", printable(question));
            let mut given = String::new();
            io::stdin().lock().take(MAX_ANSWER_BYTES).read_line(&mut given)?;
            if !given.ends_with('\n') {
                eprintln!();
            }
            ensure!(given.trim().eq_ignore_ascii_case(answer), "{refusal}, or pass --yes");
        }
        Ok(())
    }

    pub fn report(&self, reply: &impl serde::Serialize, success: String) -> Result<()> {
        if self.json { print_json(reply) } else { print_lines([success]) }
    }
}
