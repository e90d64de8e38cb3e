//! The folder that takes the report's two files.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::page;
use crate::report::Report;

const FILES: [&str; 2] = ["report.json", "report.html"];

/// It can be written, and holds no report that could be lost or taken for this run's.
pub struct Folder(PathBuf);

impl Folder {
    pub fn prepare(path: Option<&Path>, started: &str) -> Result<Self> {
        let default = format!("accept-{}", started.replace(['-', ':'], ""));
        let path = path.unwrap_or(default.as_ref());
        if FILES.iter().any(|name| path.join(name).symlink_metadata().is_ok()) {
            return Err(Error::ReportExists(path.into()));
        }
        // It is made only with the report, so that a run that breaks off leaves nothing.
        let nearest = path.ancestors().find(|it| it.symlink_metadata().is_ok()).unwrap_or(Path::new("."));
        tempfile::tempfile_in(nearest).map_err(|cause| Error::Folder(path.into(), cause))?;
        Ok(Self(path.into()))
    }

    pub fn save(&self, report: &Report) -> Result<[PathBuf; 2]> {
        let json = serde_json::to_string_pretty(report).expect("a report has no maps") + "\n";
        let paths = FILES.map(|name| self.0.join(name));
        for (path, text) in paths.iter().zip([json, page::render(report).into_string()]) {
            fs::create_dir_all(&self.0)
                .and_then(|()| File::create_new(path))
                .and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
                .map_err(|cause| Error::Write(path.clone(), cause))?;
        }
        Ok(paths)
    }
}
