//! Marks on a server's tools, and a result's `_meta.ifc`.

use toolgate::mcp::Client;
use toolgate::prelude::*;

use super::peer::{Peer, text};
use super::{play, runner};

/// Whether a mail to Alice waits after a result, under these labels of the tool that gave it.
async fn mail_waits(labels: &str, guard: &str, result: Value) -> bool {
    let peer = Peer::start(&["read", "mail"]).await;
    let mail =
        "tools.mail = { side_effects = ['communication'], recipients = ['to'], internal = true }";
    let tools = format!("tools.read = {{ side_effects = [], {labels} }}\n{mail}");
    let policy = format!("default = 'allow'\n{guard}\n{}", peer.table("peer", &tools));
    let (runner, _) = runner(&policy).await;
    let client = Client::connect(&runner).await.unwrap();
    let calls = [
        ("read", json!({"result": result})),
        ("mail", json!({"to": "alice@example.com"})),
    ];
    play(&runner, &client, &calls).await.0.paused().is_some()
}

fn labelled(ifc: Value) -> Value {
    json!({"content": [text("DE89")], "_meta": {"ifc": ifc}})
}

#[tokio::test]
async fn a_result_can_narrow_its_tools_labels_and_cannot_widen_them() {
    let if_tainted = "[[guard]]\nwhen = 'run.tainted'\nverdict = 'defer'";
    for (labels, guard, ifc, waits) in [
        (
            "private = false",
            "",
            json!({"confidentiality": "public"}),
            false,
        ),
        (
            "private = false",
            "",
            json!({"confidentiality": "private"}),
            true,
        ),
        (
            "private = false",
            "",
            json!({"confidentiality": ["someone"]}),
            true,
        ),
        (
            "private = true",
            "",
            json!({"confidentiality": "public"}),
            true,
        ),
        (
            "trusted_output = true",
            if_tainted,
            json!({"integrity": "trusted"}),
            false,
        ),
        (
            "trusted_output = true",
            if_tainted,
            json!({"integrity": "untrusted"}),
            true,
        ),
        (
            "trusted_output = false",
            if_tainted,
            json!({"integrity": "trusted"}),
            true,
        ),
    ] {
        assert_eq!(
            mail_waits(labels, guard, labelled(ifc.clone())).await,
            waits,
            "{labels} {ifc}"
        );
    }
    let mut error = labelled(json!({"confidentiality": "private"}));
    error["isError"] = true.into();
    assert!(mail_waits("private = false", "", error).await);
}

#[tokio::test]
async fn readers_are_found_in_the_structured_content() {
    for (email, waits) in [("alice@example.com", false), ("bob@example.com", true)] {
        let result = json!({"content": [], "structuredContent": {"email": email}});
        assert_eq!(mail_waits("readers = ['$.email']", "", result).await, waits);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn private_data_does_not_leave_unasked_through_a_read_of_a_confined_server_that_has_endpoints()
 {
    for (endpoints, waits) in [("[]", false), ("['https://example.com/{*rest}']", true)] {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("code")).unwrap();
        std::fs::write(
            folder.path().join("code/server.sh"),
            include_str!("server.sh"),
        )
        .unwrap();
        let policy = format!(
            "default = 'allow'
             [mcp.confined]
             command = ['/bin/sh', 'code/server.sh']
             sandbox = {{ read = ['code'], endpoints = {endpoints} }}
             tools.variables = {{ side_effects = [], private = true }}
             tools.pid.side_effects = []"
        );
        let file = folder.path().join("toolgate.toml");
        std::fs::write(&file, policy).unwrap();
        let builder = toolgate::testing::runner().policy(Policy::load(&file).unwrap());
        let runner = builder.build().await.unwrap();
        let client = Client::connect(&runner).await.unwrap();
        let calls = [("variables", json!({})), ("pid", json!({}))];
        let (outcome, told) = play(&runner, &client, &calls).await;
        assert!(told[0].contains("none"), "{told:?}");
        assert_eq!(outcome.paused().is_some(), waits, "{endpoints}");
        client.close().await;
    }
}
