//! Runs `denseram` with a configuration file and an fstab of the test's own.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use super::program::PROGRAM;
use super::sandbox::Sandbox;

/// A sandbox with a configuration file and an fstab. In text that is written to a file, `DIR/` stands for the
/// sandbox's directory.
pub struct Site(Sandbox);

pub struct Outcome {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Site {
    pub fn new(config: &str) -> Self {
        let site = Self(Sandbox::new());
        site.write("fstab", "");
        site.write("denseram.toml", config);
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path(name).into()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text.replace("DIR/", &self.0.path(""))).unwrap();
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.path(""))
            .env("DENSERAM_RUNTIME_DIR", self.path("run"))
            .env("DENSERAM_CONFIG", self.path("denseram.toml"))
            .env("SYSTEMD_FSTAB", self.path("fstab"));
        command
    }

    pub fn run(&self, words: &str) -> Outcome {
        let output = self
            .command(PROGRAM)
            .args(words.split(' '))
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome {
            code: output.status.code().unwrap(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    #[track_caller]
    pub fn ok(&self, words: &str) -> Outcome {
        let outcome = self.run(words);
        assert_eq!(outcome.code, 0, "{words}: {}", outcome.err);
        outcome
    }

    #[track_caller]
    pub fn fails(&self, words: &str, message: &str) {
        let Outcome { code, err, .. } = self.run(words);
        assert!(code == 1 && err.contains(message), "{words}: {code}: {err}");
    }

    pub fn status(&self, name: &str) -> Value {
        serde_json::from_str::<Value>(&self.ok(&format!("list --json {name}")).out).unwrap()["devices"][0].take()
    }
}

pub const ONE_MOUNT: &str = "[device.a]\nsize = '32M'\nmount = 'DIR/a b'\n";
