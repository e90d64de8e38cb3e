//! One line of what a check has found. `forebay check --json` and the acceptance report print its fields.

#[derive(serde::Serialize)]
pub struct Finding {
    pub topic: &'static str,
    pub found: String,
    /// What to do, if what was found is a problem.
    pub fix: Option<String>,
}

impl Finding {
    pub fn new(topic: &'static str, found: impl ToString) -> Self {
        Self { topic, found: found.to_string(), fix: None }
    }

    pub fn fix(self, fix: &str) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub fn fix_unless(self, is_good: bool, fix: &str) -> Self {
        if is_good { self } else { self.fix(fix) }
    }
}
