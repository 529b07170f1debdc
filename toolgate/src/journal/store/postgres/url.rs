//! A Postgres URL, read so that its password is never shown.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use tokio_postgres::config::{Config, Host, SslMode};

use crate::journal::StoreError;
use crate::record::Secrets;

const MAX_URL: usize = 8 << 10;

/// Where a Postgres database is, and how to log in. It prints without its password.
///
/// With no `sslmode`, a server on another machine must offer TLS. Every mode that uses TLS checks the certificate and
/// its host name, against the system's roots and those in the file that `sslrootcert` names.
#[derive(Clone, PartialEq)]
pub struct PostgresUrl {
    pub(super) config: Box<Config>,
    pub(super) roots: Option<PathBuf>,
}

impl PostgresUrl {
    pub(crate) fn user(&self) -> &str {
        self.config.get_user().unwrap_or_default()
    }

    pub(crate) fn password(&self) -> Option<&str> {
        std::str::from_utf8(self.config.get_password()?).ok()
    }

    /// Adds the password to the secrets that are looked for.
    pub(crate) fn share_password(&self, secrets: &Secrets) {
        let Some(password) = self.password() else {
            return;
        };
        if !Secrets::is_word(password) && password != self.user() && password != self.database() {
            secrets.learn(password);
            return;
        }
        // A password such as `postgres` is ordinary text everywhere else.
        secrets.learn_between(&format!("//{}:", self.user()), password, "@");
        secrets.learn_between("password=", password, "");
        secrets.learn_between("PASSWORD=", password, "");
    }

    pub(crate) fn database(&self) -> &str {
        self.config.get_dbname().unwrap_or(self.user())
    }

    /// `host:port`, or several with commas between them.
    pub(crate) fn address(&self) -> String {
        let ports = self.config.get_ports();
        let address = |(index, host): (usize, &Host)| {
            let port = ports.get(index).or(ports.first()).unwrap_or(&5432);
            match host {
                Host::Tcp(name) if name.contains(':') => format!("[{name}]:{port}"),
                Host::Tcp(name) => format!("{name}:{port}"),
                #[cfg(unix)]
                Host::Unix(folder) => format!("{}:{port}", folder.display()),
            }
        };
        self.config
            .get_hosts()
            .iter()
            .enumerate()
            .map(address)
            .collect::<Vec<_>>()
            .join(",")
    }
}

fn is_local(config: &Config) -> bool {
    let is_this_machine = |host: &Host| match host {
        Host::Tcp(name) => {
            name == "localhost"
                || name
                    .parse()
                    .is_ok_and(|address: IpAddr| address.is_loopback())
        }
        #[cfg(unix)]
        Host::Unix(_) => true,
    };
    config.get_hosts().iter().all(is_this_machine)
        && config.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

impl FromStr for PostgresUrl {
    type Err = StoreError;

    fn from_str(text: &str) -> Result<Self, StoreError> {
        let wrong = |problem: &str| {
            StoreError::Location(format!(
                "the Postgres URL is not usable: {problem}; write it as postgres://USER:PASSWORD@HOST:PORT/DATABASE"
            ))
        };
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        if !is_scheme(scheme) {
            return Err(wrong("it does not start with postgres://"));
        }
        if rest.len() > MAX_URL {
            return Err(wrong(&format!(
                "it is longer than the limit of {MAX_URL} bytes"
            )));
        }
        // Read any other way, part of such a password would be taken for the host, and shown.
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        if query.contains('@') || place.matches('@').count() > 1 {
            return Err(wrong(
                "an @ in a name or password must be written %40, and a ? must be written %3F",
            ));
        }
        // The driver knows neither `sslrootcert` nor every `sslmode`, so those two are taken out for it.
        let mut mode = None;
        let mut roots = None;
        let mut others = Vec::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=').unwrap_or((pair, "")) {
                ("sslmode", value) => mode = Some(value.to_ascii_lowercase()),
                ("sslrootcert", "system") => {}
                ("sslrootcert", path) => {
                    roots = Some(
                        percent_decode_str(path)
                            .decode_utf8_lossy()
                            .into_owned()
                            .into(),
                    )
                }
                _ => others.push(pair),
            }
        }
        let mut config: Config = format!("postgres://{place}?{}", others.join("&"))
            .parse()
            .map_err(|_| {
                wrong("its port, or a parameter after the ?, is not valid or not known")
            })?;
        if config.get_hosts().is_empty() {
            return Err(wrong("it names no host"));
        }
        config.ssl_mode(match mode.as_deref() {
            None if is_local(&config) && roots.is_none() => SslMode::Disable,
            Some("disable") => SslMode::Disable,
            Some("prefer") => SslMode::Prefer,
            None | Some("require" | "verify-ca" | "verify-full") => SslMode::Require,
            Some(_) => {
                return Err(wrong(
                    "sslmode is disable, prefer, require, verify-ca or verify-full",
                ));
            }
        });
        Ok(Self {
            config: Box::new(config),
            roots,
        })
    }
}

pub(in crate::journal::store) fn is_scheme(scheme: &str) -> bool {
    ["postgres", "postgresql"]
        .iter()
        .any(|known| scheme.eq_ignore_ascii_case(known))
}

impl fmt::Display for PostgresUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let at = if self.user().is_empty() { "" } else { "@" };
        write!(
            f,
            "postgres://{}{at}{}/{}",
            self.user(),
            self.address(),
            self.database()
        )
    }
}

impl fmt::Debug for PostgresUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_machine_needs_tls_unless_the_url_says_otherwise() {
        let mode = |text: &str| text.parse::<PostgresUrl>().unwrap().config.get_ssl_mode();
        assert_eq!(mode("postgres://u@db.example/app"), SslMode::Require);
        assert_eq!(
            mode("postgres://u@localhost,db.example/app"),
            SslMode::Require
        );
        assert_eq!(
            mode("postgres://u@localhost/app?hostaddr=192.0.2.1"),
            SslMode::Require
        );
        assert_eq!(
            mode("postgres://u@db.example/app?sslmode=disable"),
            SslMode::Disable
        );
        assert_eq!(mode(" PostgreSQL://u@[::1]:6543/app\r\n"), SslMode::Disable);
        assert_eq!(
            mode("postgres://u@localhost/app?application_name=a&sslmode=verify-full"),
            SslMode::Require
        );
    }

    #[test]
    fn a_password_that_is_an_ordinary_word_is_erased_only_where_it_stands_as_one() {
        let scrub = |url: &str, text: &str| {
            let secrets = Secrets::default();
            url.parse::<PostgresUrl>().unwrap().share_password(&secrets);
            secrets.scrub_text(format!("{text} {url}"))
        };
        assert_eq!(
            scrub(
                "postgres://postgres:postgres@db/app",
                "We run postgres. PGPASSWORD=postgres"
            ),
            "We run postgres. PGPASSWORD=[REDACTED] postgres://postgres:[REDACTED]@db/app"
        );
        assert_eq!(
            scrub("postgres://u:shop_dev@db/shop_dev", "shop_dev"),
            "shop_dev postgres://u:[REDACTED]@db/shop_dev"
        );
        assert_eq!(
            scrub("postgres://u:kXqPzRtw@db/app", "kXqPzRtw"),
            "[REDACTED] postgres://u:[REDACTED]@db/app"
        );
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_part_of_a_password_is_shown(middle in "[@:/?&=#%,\\[\\] a4]{0,4}", in_query: bool) {
            let password = format!("QQ{middle}ZZ");
            let text = if in_query {
                format!("postgres://db.example:5432/app?password={password}")
            } else {
                format!("postgres://app:{password}@db.example/app")
            };
            let shown = match text.parse::<crate::journal::Location>() {
                Ok(location) => format!("{location} {location:?}"),
                Err(error) => format!("{error} {error:?}"),
            };
            proptest::prop_assert!(!shown.contains("QQ") && !shown.contains("ZZ"), "{shown}");
        }
    }
}
