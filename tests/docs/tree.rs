//! The files of the checkout, and what its Markdown pages hold.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Every text file, by its path from the root.
pub fn files() -> Vec<(PathBuf, String)> {
    let mut folders = vec![root().to_owned()];
    let mut files = Vec::new();
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            let path = entry.path();
            let name = entry.file_name();
            if path == root().join("target")
                || path.join("CACHEDIR.TAG").exists()
                || name.to_string_lossy().starts_with('.')
            {
                continue;
            }
            if entry.file_type().unwrap().is_dir() {
                folders.push(path);
            } else if let Ok(text) = fs::read_to_string(&path) {
                files.push((path.strip_prefix(root()).unwrap().into(), text));
            }
        }
    }
    files
}

#[derive(Default)]
pub struct Page {
    pub path: PathBuf,
    /// Each fenced block's first line, and its text.
    pub blocks: Vec<(String, String)>,
    pub spans: Vec<String>,
    pub links: Vec<String>,
    pub anchors: Vec<String>,
}

/// The README and the manual.
pub fn pages() -> Vec<Page> {
    let manual = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let manual = manual.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    manual.chain([root().join("README.md")]).map(|path| Page::read(&path)).collect()
}

impl Page {
    pub fn read(path: &Path) -> Self {
        let source = fs::read_to_string(path).unwrap();
        let mut text = String::new();
        let mut page = Self { path: path.into(), ..Self::default() };
        let mut kind = String::new();
        for event in Parser::new_ext(&source, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::CodeBlock(block)) => {
                    kind = if let CodeBlockKind::Fenced(kind) = block {
                        kind.into_string()
                    } else {
                        String::new()
                    };
                    text.clear();
                }
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Text(part) => text += &part,
                Event::Code(span) => {
                    text += &span;
                    page.spans.push(span.into_string());
                }
                Event::End(TagEnd::CodeBlock) => page.blocks.push((kind.clone(), text.clone())),
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&text)),
                _ => {}
            }
        }
        page
    }

    pub fn name(&self) -> String {
        self.path.strip_prefix(root()).unwrap().display().to_string()
    }
}

/// As GitHub names a heading.
fn anchor(heading: &str) -> String {
    heading.to_lowercase().replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
}
