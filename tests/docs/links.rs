//! Links between pages, and the pages that code and messages name.

use std::path::Path;

use anyhow::{Context, Result};

use crate::report;
use crate::tree::{Page, files, pages, root};

/// `link` starts at the folder of `from`.
fn follow(from: &Path, link: &str) -> Result<()> {
    let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if path.is_empty() { from.into() } else { from.parent().unwrap().join(path) };
    let exists =
        target.exists() && (anchor.is_empty() || Page::read(&target).anchors.iter().any(|it| it == anchor));
    exists.then_some(()).context(format!("{link} leads nowhere"))
}

#[test]
fn every_link_leads_to_a_file_and_its_heading() {
    let mut results = Vec::new();
    for page in pages() {
        let local = page.links.iter().filter(|link| !link.contains("://"));
        results.extend(local.map(|link| follow(&page.path, link).context(page.name())));
    }
    report(results, 100);
}

#[test]
fn every_page_is_linked_from_the_readme_or_a_page_that_is() {
    let pages = pages();
    let names = |from: &Page, to: &Page| {
        from.links
            .iter()
            .any(|link| Path::new(link.split('#').next().unwrap()).file_name() == to.path.file_name())
    };
    let readme = pages.last().unwrap();
    let listed: Vec<_> = pages.iter().filter(|page| names(readme, page)).chain([readme]).collect();
    let is_reached = |page: &Page| listed.iter().any(|from| names(from, page));
    report(
        pages.iter().map(|page| is_reached(page).then_some(()).context(format!("{} is lost", page.name()))),
        13,
    );
}

#[test]
fn the_pages_that_code_and_messages_name_exist() {
    let mut results = Vec::new();
    // What was released cannot follow a renamed page.
    for (path, text) in files().iter().filter(|(path, _)| !path.starts_with("tests/released")) {
        for (start, _) in text.match_indices("docs/") {
            let is_part = |c: char| c.is_ascii_alphanumeric() || "/.#-_".contains(c);
            let link = text[start..].split(|c| !is_part(c)).next().unwrap().trim_end_matches('.');
            if link.contains(".md") {
                let followed = follow(&root().join("README.md"), link);
                results.push(followed.context(path.display().to_string()));
            }
        }
    }
    report(results, 10);
}
