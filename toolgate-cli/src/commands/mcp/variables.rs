//! Which of this process's variables a server gets, and which are taken for credentials.
//!
//! A desktop client sets an entry's `env` block for the program that it starts, which is now the proxy. Nothing tells
//! those variables from the rest of the environment.

use toolgate::mcp::McpServer;

use crate::output;

/// A name that has one of these words, or its plural, is a credential's.
const SECRET_WORDS: &str = "AUTH AUTHENTICATION AUTHORIZATION BASICAUTH BEARER CONNECTION CONNECTIONSTRING COOKIE DSN \
                            HEADER JWT OAUTH PAT PIN PRIVATE PW PWD WEBHOOK";
/// These count at the end of a word too, since names such as `PGPASSWORD` and `APIKEY` are usual.
const SECRET_ENDINGS: &str = "CREDENTIAL KEY PASS PASSCODE PASSPHRASE PASSWD PASSWORD SECRET TOKEN";
/// Words that only end like those.
const PLAIN_WORDS: &str = "BYPASS COMPASS HOTKEY MONKEY";
/// After one of these, a key is the public name of a thing, as in `JIRA_PROJECT_KEY`.
const NAMED_BY_KEYS: &str = "BOARD ISSUE PARTITION PROJECT SORT SPACE";
/// A run of letters and digits of this length is taken for a key.
const KEY_LENGTH: usize = 20;
/// These are toolgate's own, and no server's business.
const OWN: [&str; 6] = [
    "TOOLGATE_",
    "STAGE0_",
    "PROVABLY_",
    "SOURCERYKIT_",
    "POSTGRES_URL",
    "RUST_LOG",
];
/// The system or a shell sets these, so they say nothing of an `env` block. A server gets those that it needs anyway.
const AMBIENT: &str = "_ APPDATA COLORTERM COMSPEC DISPLAY EDITOR HOME HOMEDRIVE HOMEPATH HOSTNAME LANG LANGUAGE \
                       LOCALAPPDATA LOGNAME LS_COLORS MAIL OLDPWD PAGER PATH PATHEXT PROCESSOR_ARCHITECTURE PROGRAMFILES \
                       PWD SHELL SHLVL SYSTEMDRIVE SYSTEMROOT TEMP TERM TMP TMPDIR TZ USER USERNAME USERPROFILE WINDIR";
const AMBIENT_STARTS: [&str; 7] = ["__", "DBUS_", "LC_", "SSH_", "TERM_", "XDG_", "XPC_"];
const NAMES_SHOWN: usize = 12;

/// A value that is taken for a credential is redacted wherever it turns up, so only whole words of the name count.
pub(super) fn is_credential(name: &str, value: &str) -> bool {
    let words = words_of(name);
    let previous = std::iter::once("").chain(words.iter().map(String::as_str));
    let mut pairs = previous.zip(&words);
    pairs.any(|(previous, word)| is_secret_word(previous, word)) || holds_credential(value)
}

fn is_secret_word(previous: &str, word: &str) -> bool {
    let is_in = |list: &str, word: &str| list.split(' ').any(|listed| listed == word);
    let singular = word.strip_suffix('S').unwrap_or(word);
    let is_plain = is_in(PLAIN_WORDS, word)
        || singular == "KEY" && is_in(NAMED_BY_KEYS, previous)
        || previous == "MAX" && word != singular;
    let is_secret = |word: &str| {
        is_in(SECRET_WORDS, word)
            || SECRET_ENDINGS
                .split(' ')
                .any(|ending| word.ends_with(ending))
    };
    !is_plain && (is_secret(word) || is_secret(singular))
}

/// The words of `API_KEY_2`, `X-Api-Key` or `apiKey`, in capitals.
fn words_of(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut follows_lowercase = false;
    for letter in name.chars() {
        if follows_lowercase && letter.is_ascii_uppercase() {
            spaced.push(' ');
        }
        follows_lowercase = letter.is_ascii_lowercase();
        spaced.push(letter.to_ascii_uppercase());
    }
    let words = spaced.split(|c: char| !c.is_ascii_alphabetic());
    words
        .filter(|word| !word.is_empty())
        .map(str::to_owned)
        .collect()
}

/// Whether a text has a password in a URL, or something that looks like a key.
pub(super) fn holds_credential(text: &str) -> bool {
    let authority = text
        .split_once("://")
        .and_then(|(_, rest)| rest.split('/').next());
    let is_key = |run: &str| {
        run.len() >= KEY_LENGTH
            && run.contains(|c: char| c.is_ascii_digit())
            && run.contains(char::is_alphabetic)
    };
    authority.is_some_and(|authority| authority.contains('@'))
        || text.to_ascii_lowercase().contains("password=")
        || text.split(|c: char| !c.is_ascii_alphanumeric()).any(is_key)
}

/// The variables that someone may have meant for a server.
fn candidates() -> impl Iterator<Item = (String, String)> {
    let readable = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    readable.filter(|(name, _)| {
        let name = name.to_ascii_uppercase();
        !AMBIENT.split(' ').any(|ambient| ambient == name)
            && !OWN
                .iter()
                .chain(&AMBIENT_STARTS)
                .any(|start| name.starts_with(start))
    })
}

/// A command that is typed after `--` gets what it would have got without the proxy, but for credentials.
pub(super) fn inherited() -> impl Iterator<Item = (String, String)> {
    candidates().filter(|(name, value)| !is_credential(name, value))
}

/// Says which variables reach no server.
pub(super) fn warn_of_withheld<'a>(
    servers: impl Iterator<Item = &'a McpServer> + Clone,
    is_wrapped: bool,
) {
    if servers.clone().all(|server| server.command.is_empty()) {
        return;
    }
    let is_used = |name: &String| {
        servers.clone().any(|server| {
            let of_http = server
                .bearer_env
                .iter()
                .chain(server.header_env.values())
                .chain(&server.oauth.client_secret_env);
            server
                .env
                .keys()
                .chain(&server.secret_env)
                .chain(of_http)
                .any(|used| used == name)
        })
    };
    let mut withheld: Vec<_> = candidates()
        .map(|(name, _)| name)
        .filter(|name| !is_used(name))
        .collect();
    if withheld.is_empty() {
        return;
    }
    withheld.sort();
    if withheld.len() > NAMES_SHOWN {
        let more = withheld.split_off(NAMES_SHOWN).len();
        withheld.push(format!("and {more} more"));
    }
    let fix = if is_wrapped {
        "these look like credentials, so hand one on with --secret-env NAME"
    } else {
        "if a server needs one, put it in its table's `env` or `secret_env`"
    };
    output::note(format_args!(
        "warning: no server gets {}; {fix}",
        withheld.join(", ")
    ));
}
