//! The names of fields and headers that hold secrets. Names are compared without their case, `_` and `-`.

use std::sync::LazyLock;

use ::http::header::HeaderName;

/// A name that ends in one of these is a credential's, wherever it stands.
const CREDENTIAL_ENDINGS: &[&str] = &[
    "password",
    "passwordconfirmation",
    "passwd",
    "passphrase",
    "secret",
    "apikey",
    "accesskey",
    "secretkey",
    "privatekey",
    "subscriptionkey",
    "accesstoken",
    "refreshtoken",
    "apitoken",
    "authtoken",
    "bearertoken",
    "bottoken",
    "privatetoken",
    "securitytoken",
    "sessiontoken",
    "clientassertion",
    "codeverifier",
];

/// These are a credential's only as the whole name: `valid_token` is not.
const CREDENTIAL_NAMES: &[&str] = &["idtoken", "jwt"];

const AUTH_HEADERS: &[&str] = &["authorization", "proxyauthorization"];
const AUTH_SCHEMES: &[&str] = &["basic", "bearer", "token"];
const COOKIE_HEADERS: &[&str] = &["cookie", "setcookie"];

/// These are secret in a query or a form. In JSON they are mostly data, such as the `key` of an issue.
const QUERY_NAMES: &[&str] = &[
    "key",
    "appkey",
    "appid",
    "token",
    "auth",
    "authorization",
    "pwd",
    "signature",
    "sig",
    "xamzsignature",
    "xamzcredential",
    "xgoogsignature",
];

fn letters(name: &str) -> impl DoubleEndedIterator<Item = u8> {
    name.bytes()
        .filter(|byte| !matches!(byte, b'_' | b'-'))
        .map(|byte| byte.to_ascii_lowercase())
}

fn same_name(left: &str, right: &str) -> bool {
    letters(left).eq(letters(right))
}

/// Whether a client lists this name in its `secret_fields`.
pub(in crate::http) fn is_named(name: &str, named: &[String]) -> bool {
    named.iter().any(|secret| same_name(secret, name))
}

pub(in crate::http) fn is_credential_name(name: &str) -> bool {
    let ends_with = |ending: &&str| {
        let tail = letters(name).rev().take(ending.len());
        tail.eq(ending.bytes().rev())
    };
    CREDENTIAL_ENDINGS.iter().any(ends_with) || is_one_of(name, CREDENTIAL_NAMES)
}

/// Whether a JSON field of this name may hold a credential. Its value decides.
pub(super) fn may_hold_credential(name: &str) -> bool {
    const WHOLE_NAMES: [&[&str]; 3] = [&["token"], AUTH_HEADERS, COOKIE_HEADERS];
    // This runs for each key of each body, and the last three letters rule out nearly every name at once.
    static TAILS: LazyLock<Vec<u32>> = LazyLock::new(|| {
        let known = [CREDENTIAL_ENDINGS, CREDENTIAL_NAMES]
            .into_iter()
            .chain(WHOLE_NAMES);
        known.flatten().map(|known| last_letters(known)).collect()
    });
    TAILS.contains(&last_letters(name))
        && (is_credential_name(name) || WHOLE_NAMES.iter().any(|known| is_one_of(name, known)))
}

/// The last three letters, as one number.
fn last_letters(name: &str) -> u32 {
    let last = letters(name).rev().take(3);
    last.fold(0, |number, letter| number << 8 | u32::from(letter))
}

/// Whether a JSON field repeats a header with a credential, as a log or an echo of a request does.
pub(super) fn repeats_secret_header(name: &str, value: &str) -> bool {
    // Other data goes by these names too, such as the id of a card's `authorization`.
    let has_scheme = || {
        let scheme = value.split_once(' ').map_or("", |(scheme, _)| scheme);
        is_one_of(scheme, AUTH_SCHEMES)
    };
    is_one_of(name, AUTH_HEADERS) && has_scheme()
        || is_one_of(name, COOKIE_HEADERS) && value.contains('=')
}

fn is_one_of(name: &str, known: &[&str]) -> bool {
    known.iter().any(|known| same_name(known, name))
}

/// Whether an item of a list could be a credential. A form's errors, as in `"password": ["is too short"]`, are not.
pub(super) fn is_one_word(item: &str) -> bool {
    !item.is_empty() && !item.contains(char::is_whitespace)
}

pub(super) fn is_secret_in_query(name: &str) -> bool {
    is_credential_name(name) || is_one_of(name, QUERY_NAMES)
}

/// Headers are never recorded. This says which ones' values to look for elsewhere, and not to hand on.
pub(in crate::http) fn is_secret_header(name: &HeaderName, named: &[String]) -> bool {
    let name = name.as_str();
    let is_secret = |word| {
        matches!(
            word,
            "authorization"
                | "auth"
                | "cookie"
                | "key"
                | "apikey"
                | "token"
                | "secret"
                | "password"
        )
    };
    let has_secret_word = name.split(['-', '_']).any(is_secret);
    // `Idempotency-Key` and `X-RateLimit-Token-Limit` only sound secret.
    let is_harmless = name.contains("idempotency") || name.starts_with("x-ratelimit");
    (has_secret_word && !is_harmless) || is_named(name, named)
}
