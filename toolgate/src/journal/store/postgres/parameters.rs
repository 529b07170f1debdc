//! The parameters after the `?` of a Postgres URL: libpq's, and those that hosted services print for other drivers.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;

/// The driver reads these itself.
const FOR_DRIVER: &[&str] = &[
    "application_name",
    "channel_binding",
    "connect_timeout",
    "dbname",
    "host",
    "hostaddr",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_retries",
    "load_balance_hosts",
    "password",
    "port",
    "sslnegotiation",
    "target_session_attrs",
    "tcp_user_timeout",
    "user",
];

/// These tune another driver's pool, or mark the URL for a service's own use. None bears on safety.
const IGNORED: &[&str] = &[
    "connection_limit",
    "fallback_application_name",
    "max_connection_lifetime",
    "max_idle_connection_lifetime",
    "pgbouncer",
    "pool",
    "pool_mode",
    "pool_timeout",
    "prepareThreshold",
    "socket_timeout",
    "sslcompression",
    "sslsni",
    "statement_cache_size",
    "supa",
    "uselibpqcompat",
    "workaround",
];

/// What `sslmode` asks for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TlsMode {
    Disable,
    Prefer,
    Require,
    VerifyFull,
}

#[derive(Default)]
pub(super) struct Parameters {
    /// Pairs that the driver is given, still percent-encoded.
    pub(super) for_driver: Vec<String>,
    /// The words of `options` that go to the server, still with their escapes.
    pub(super) options: Vec<String>,
    /// It is set after logging in, since a pooler would refuse it in `options`, or drop it in silence.
    pub(super) search_path: Option<String>,
    pub(super) tls_mode: Option<TlsMode>,
    pub(super) roots: Option<PathBuf>,
    pub(super) certificate: Option<PathBuf>,
    pub(super) key: Option<PathBuf>,
    /// `ssl=true` was given, which counts if `sslmode` is not.
    asks_for_tls: bool,
}

/// Why a parameter is refused.
enum Refusal {
    Unknown,
    /// Its value is not valid. This is what it may be.
    Value(&'static str),
}

impl Parameters {
    /// The error says what is wrong, and quotes no value.
    pub(super) fn parse(query: &str) -> Result<Self, String> {
        let mut parameters = Self::default();
        let mut may_be_in_password = false;
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let name = decode(name);
            match parameters.take(&name, value) {
                Ok(()) => {}
                Err(Refusal::Value(allowed)) => return Err(format!("{name} must be {allowed}")),
                Err(Refusal::Unknown) if may_be_in_password => {
                    return Err(
                        "a parameter after the password is not supported; an & in a password must be written %26"
                            .into(),
                    );
                }
                Err(Refusal::Unknown) => {
                    return Err(format!(
                        "the parameter {name:.64} is not supported, so remove it",
                        name = name.escape_debug().to_string()
                    ));
                }
            }
            may_be_in_password |= name == "password";
        }
        if parameters.asks_for_tls {
            parameters.tls_mode.get_or_insert(TlsMode::Require);
        }
        Ok(parameters)
    }

    fn take(&mut self, name: &str, encoded: &str) -> Result<(), Refusal> {
        let value = decode(encoded);
        match (name, value.to_ascii_lowercase().as_str()) {
            ("sslmode", "disable") => self.tls_mode = Some(TlsMode::Disable),
            ("sslmode", "allow" | "prefer") => self.tls_mode = Some(TlsMode::Prefer),
            ("sslmode", "require" | "verify-ca") => self.tls_mode = Some(TlsMode::Require),
            ("sslmode", "verify-full") => self.tls_mode = Some(TlsMode::VerifyFull),
            ("sslmode", _) => {
                return Err(Refusal::Value(
                    "disable, prefer, require, verify-ca or verify-full",
                ));
            }
            ("ssl", "true" | "1" | "require") | ("sslaccept", "strict") => self.asks_for_tls = true,
            ("ssl", _) => return Err(Refusal::Value("true, and sslmode has the other choices")),
            ("sslaccept", _) => {
                return Err(Refusal::Value(
                    "strict, and sslrootcert can name the server's certificate",
                ));
            }
            ("sslrootcert", "system") => self.asks_for_tls = true,
            ("sslrootcert", _) => self.roots = Some(value.into()),
            ("sslcert", _) => self.certificate = Some(value.into()),
            ("sslkey", _) => self.key = Some(value.into()),

            // These ask for what is so already.
            ("gssencmode", "disable" | "prefer")
            | ("client_encoding", "utf8" | "utf-8" | "auto")
            | ("ssl_min_protocol_version", "tlsv1" | "tlsv1.1" | "tlsv1.2") => {}
            ("gssencmode", _) => return Err(Refusal::Value("disable or prefer")),
            ("client_encoding", _) => return Err(Refusal::Value("UTF8")),
            ("ssl_min_protocol_version", _) => return Err(Refusal::Value("at most TLSv1.2")),

            ("options", _) => self.take_options(&value),
            ("search_path" | "currentSchema", _) => self.search_path = Some(value),
            ("schema", _) => self.search_path = Some(format!("\"{}\"", value.replace('"', "\"\""))),
            ("keepalives_count", _) => self.pass_on("keepalives_retries", encoded)?,
            ("target_session_attrs", "primary") => self.pass_on(name, "read-write")?,
            _ if FOR_DRIVER.contains(&name) => self.pass_on(name, encoded)?,
            _ if IGNORED.contains(&name) => {}
            _ => return Err(Refusal::Unknown),
        }
        Ok(())
    }

    fn pass_on(&mut self, name: &str, encoded: &str) -> Result<(), Refusal> {
        let pair = format!("{name}={encoded}");
        if format!("postgres://?{pair}").parse::<Config>().is_err() {
            return Err(Refusal::Value(match name {
                "channel_binding" => "disable, prefer or require",
                "hostaddr" => "an IP address",
                "load_balance_hosts" => "disable or random",
                "sslnegotiation" => "postgres or direct",
                "target_session_attrs" => "any, primary, read-write or read-only",
                "application_name" | "dbname" | "host" | "password" | "user" => "UTF-8",
                _ => "a whole number",
            }));
        }
        self.for_driver.push(pair);
        Ok(())
    }

    fn take_options(&mut self, options: &str) {
        let mut words = words(options).into_iter();
        while let Some(mut word) = words.next() {
            if word == "-c"
                && let Some(setting) = words.next()
            {
                word = format!("-c {setting}");
            }
            let setting = word.strip_prefix("-c").or(word.strip_prefix("--"));
            match setting.and_then(|setting| setting.trim_start().split_once('=')) {
                Some((name, path))
                    if name.replace('-', "_").eq_ignore_ascii_case("search_path") =>
                {
                    self.search_path = Some(unescape(path));
                }
                _ => self.options.push(word),
            }
        }
    }
}

fn decode(encoded: &str) -> String {
    percent_decode_str(encoded).decode_utf8_lossy().into_owned()
}

/// Splits at each space that has no backslash before it, as the server does.
fn words(options: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word = String::new();
    let mut characters = options.chars();
    while let Some(character) = characters.next() {
        if character.is_ascii_whitespace() {
            words.push(std::mem::take(&mut word));
            continue;
        }
        word.push(character);
        if character == '\\' {
            word.extend(characters.next());
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    words
}

fn unescape(word: &str) -> String {
    let pieces: Vec<_> = word
        .split(r"\\")
        .map(|piece| piece.replace('\\', ""))
        .collect();
    pieces.join(r"\")
}
