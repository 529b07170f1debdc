//! Files in the forms in which editors save them.

mod dotenv;

use crate::support::Project;

#[test]
fn a_dotenv_is_read_or_stops_the_command_unless_it_is_another_programs() {
    let project = Project::new();
    for (content, warning) in [
        (
            &b"\xef\xbb\xbf# Settings\r\nexport TOOLGATE_STORE = 'memory' # for now\r\n"[..],
            "",
        ),
        (b"# Settings\rTOOLGATE_STORE=memory\r", "ends lines with CR"),
        (b"# R\xe9glages\nTOOLGATE_STORE=memory\n", "not UTF-8"),
        (b"KEY=hunter2\0\nTOOLGATE_STORE=memory\n", "NUL"),
        (
            b"A=1\nKEY=C:\\hunter2\nTOOLGATE_STORE=memory\n",
            "the setting after A",
        ),
    ] {
        project.write(".env", content);
        let ran = project.run(&["doctor"]);
        assert!(
            ran.stderr.contains(warning) && !ran.stderr.contains("hunter2"),
            "{ran:?}"
        );
        assert_eq!(ran.stdout.contains("a memory store"), warning.is_empty());
        assert_eq!(ran.stdout.is_empty(), !warning.is_empty());
    }
    project.write(".env", "APP_NAME=My App\n");
    assert!(project.run(&["doctor"]).ok().contains("there is no store"));
}

#[test]
fn a_key_file_may_have_a_byte_order_mark() {
    let project = Project::new();
    let key = "01".repeat(32);
    let [clean, resaved] = [key.clone(), format!("\u{feff}{key}\r\n")].map(|content| {
        project.write("toolgate.key", content);
        project
            .run(&["audit", "key", "--store", "toolgate.db"])
            .ok()
    });
    assert_eq!(clean, resaved);
}

#[test]
fn line_endings_do_not_change_a_multi_line_string_in_a_policy() {
    let project = Project::new();
    let tool = toolgate::ToolSpec::new("post", "Post.", serde_json::json!({"type": "object"}), &[]);
    project.write("tools.json", serde_json::json!([tool]).to_string());
    project.write(
        "runs.jsonl",
        r#"{"input": "", "calls": [{"tool": "post", "expect": "allow"}]}"#,
    );
    let policy =
        "[[rule]]\nwhen = '''size(\"\"\"a\nb\"\"\") == 3'''\nverdict = 'allow'\ntools = ['post']\n";
    project.write("toolgate.toml", policy.replace('\n', "\r\n"));
    assert!(
        project
            .run(&["policy", "test", "runs.jsonl", "--tools", "tools.json"])
            .ok()
            .contains("1 expectation met")
    );
}

#[test]
fn an_export_whose_header_has_its_keys_in_another_order_is_still_replayed() {
    let project = Project::new();
    project.write(
        "toolgate.toml",
        "default = 'allow'\n[tools.pay]\nside_effects = ['payment']",
    );
    let export = include_str!("../../../tests/formats/v1/run.jsonl");
    let moved = export
        .replacen(r#""format":1,"#, "", 1)
        .replacen("}\n", ",\"format\":1}\n", 1);
    assert!(!moved.starts_with(r#"{"format""#));
    project.write("run.jsonl", moved);
    let told = project.run(&["policy", "test", "run.jsonl"]).ok();
    assert!(told.contains("went as recorded"), "{told}");
}
