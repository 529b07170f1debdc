//! The manual: its links lead somewhere, its contents are whole, and the tutorial prints what it says.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use toolgate::prelude::*;

use crate::examples::{example, exits};

const TUTORIAL: &str = include_str!("../docs/tutorial.md");

fn pages() -> Vec<PathBuf> {
    let files = fs::read_dir("docs")
        .unwrap()
        .map(|entry| entry.unwrap().path());
    files
        .filter(|file| file.extension().is_some_and(|kind| kind == "md"))
        .collect()
}

/// A page without its code.
fn prose(page: &Path) -> String {
    fs::read_to_string(page)
        .unwrap()
        .split("```")
        .step_by(2)
        .collect()
}

fn anchors(page: &Path) -> HashSet<String> {
    let anchor = |heading: &str| {
        let heading = heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(' ', "-");
        heading.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    prose(page)
        .lines()
        .filter(|line| line.starts_with('#'))
        .map(anchor)
        .collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages()
        .into_iter()
        .chain(["README.md".into(), "CHANGELOG.md".into()])
    {
        let text: String = prose(&page).split('`').step_by(2).collect();
        let links = text
            .split("](")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            if !target.exists() || !anchor.is_empty() && !anchors(&target).contains(anchor) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_contents_have_every_page() {
    let contents = include_str!("../docs/SUMMARY.md");
    for page in pages() {
        let name = page.file_name().unwrap().to_str().unwrap();
        assert!(
            name == "SUMMARY.md" || contents.contains(&format!("({name})")),
            "{name}"
        );
    }
}

/// Follows the page from top to bottom, with the example `tutorial` as its program.
#[tokio::test]
async fn the_tutorial_prints_what_it_says() {
    let folder = TempDir::new().unwrap();
    let mut policy = String::new();
    let mut runs = 0;
    for block in TUTORIAL.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("rust,no_run", program) => {
                assert_eq!(
                    include_str!("../examples/tutorial.rs")
                        .split_once("\n\n")
                        .unwrap()
                        .1,
                    program
                );
            }
            ("toml", rules) => {
                policy += rules;
                fs::write(folder.path().join("toolgate.toml"), &policy).unwrap();
            }
            ("console", steps) => {
                for step in steps.split("$ ").skip(1) {
                    runs += usize::from(take_step(folder.path(), step).await);
                }
            }
            _ => {}
        }
    }
    assert_eq!(runs, 6);
    let (again, _) = exits(&mut example(folder.path(), "tutorial A-1 500"), 0).await;
    assert_eq!(again, "");
}

/// Returns whether it ran the program.
async fn take_step(folder: &Path, step: &str) -> bool {
    let (line, expected) = step.split_once('\n').unwrap();
    if let Some(args) = line.strip_prefix("cargo run -q ") {
        let (printed, _) = exits(&mut example(folder, &format!("tutorial {args}")), 0).await;
        assert_eq!(printed, expected, "{line}");
        return true;
    }
    let (pending, _) = exits(&mut example(folder, "toolgate approvals list --json"), 0).await;
    let (runs, _) = exits(&mut example(folder, "toolgate runs list --json"), 0).await;
    let first_id = |list: &str| {
        serde_json::from_str::<Value>(list).unwrap()[0]["id"]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    };
    let line = line
        .replace("ID", &first_id(&pending))
        .replace("RUN", &first_id(&runs));
    let (line, note) = line.split_once(" --note ").unwrap_or((&line, ""));
    let note = (!note.is_empty()).then_some(["--note", note]);
    exits(example(folder, line).args(note.into_iter().flatten()), 0).await;
    false
}
