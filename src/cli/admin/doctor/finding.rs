//! Holds the result of one of `doctor`'s checks, and formats that result for the terminal.

use denseram_config::printable;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Grade {
    Good,
    /// It works, but could work better.
    Warning,
    /// A configured device cannot work, or data is at risk.
    Failure,
}

/// The result of one check.
#[derive(Debug)]
pub struct Finding {
    pub topic: String,
    pub grade: Grade,
    pub text: String,
    /// The fix: commands to run as root, or instructions. Each is printed on its own line.
    pub remedy: Vec<String>,
}

impl Finding {
    pub fn new(topic: &str, grade: Grade, text: impl Into<String>) -> Self {
        Self {
            topic: topic.into(),
            grade,
            text: text.into(),
            remedy: Vec::new(),
        }
    }

    pub fn remedy(mut self, step: impl Into<String>) -> Self {
        self.remedy.push(step.into());
        self
    }

    /// Reports whether a kernel feature is available. If `check` failed, the finding has the grade
    /// `otherwise`, and the error's text is shown as the fix.
    pub fn of(topic: &str, check: anyhow::Result<()>, purpose: &str, otherwise: Grade) -> Self {
        match check {
            Ok(()) => Self::new(topic, Grade::Good, format!("available, for {purpose}")),
            Err(error) => Self::new(
                topic,
                otherwise,
                format!("unavailable; needed for {purpose}"),
            )
            .remedy(format!("{error:#}")),
        }
    }

    pub fn render(&self) -> String {
        let grade = match self.grade {
            Grade::Good => "ok",
            Grade::Warning => "warn",
            Grade::Failure => "FAIL",
        };
        let first = format!("{grade:<5} {:<15} {}", self.topic, self.text);
        let steps = self.remedy.iter().map(|step| format!("{:8}{step}", ""));
        [first]
            .into_iter()
            .chain(steps)
            .map(|line| printable(&line) + "\n")
            .collect()
    }
}
