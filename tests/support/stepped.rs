//! Runs a benchmark one phase at a time.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use super::bench::{Outcome, command};
use super::program::PROGRAM;

/// A benchmark that waits before each phase, so that a test can inspect or change its files between phases.
pub struct Stepped {
    pub child: Child,
    pub scratch: PathBuf,
}

impl Stepped {
    pub fn start(program: &Path, directory: &Path, arguments: &str) -> Self {
        let child = command(program, directory, &format!("{arguments} -yp --min-time 0"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let scratch = directory.join(format!("Bonnie.{}", child.id()));
        Self { child, scratch }
    }

    pub fn until_phase(directory: &Path, flags: &str, phase: u8) -> Self {
        let mut stepped = Self::start(PROGRAM.as_ref(), directory, &format!("bench {flags}"));
        stepped.advance_to(phase);
        stepped
    }

    pub fn advance_to(&mut self, phase: u8) {
        let prompts = BufReader::new(self.child.stdout.as_mut().unwrap()).split(b':');
        for prompt in prompts {
            if prompt.unwrap() == format!("\n{phase}").as_bytes() {
                return;
            }
            writeln!(self.child.stdin.as_ref().unwrap()).unwrap();
        }
        panic!("the benchmark ended before phase {phase}");
    }

    pub fn finish(self) -> Outcome {
        self.child.wait_with_output().unwrap().into()
    }
}
