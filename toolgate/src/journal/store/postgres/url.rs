//! A Postgres URL, read so that its password is never shown.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use tokio_postgres::config::{Config, Host, SslMode};

use super::parameters::{Parameters, TlsMode};
use crate::journal::StoreError;
use crate::record::Secrets;

const MAX_URL: usize = 8 << 10;

/// Where a Postgres database is, and how to log in. It prints without its password.
///
/// With no `sslmode`, a server on another machine must offer TLS. Every mode that uses TLS checks the certificate and
/// its host name, against the system's roots and those in the file that `sslrootcert` names. If that file
/// has the server's own certificate, only `verify-full` checks the host name as well.
#[derive(Clone, PartialEq)]
pub struct PostgresUrl {
    pub(super) config: Box<Config>,
    pub(super) search_path: Option<String>,
    pub(super) tls: Box<TlsSettings>,
}

#[derive(Clone, PartialEq)]
pub(super) struct TlsSettings {
    pub(super) roots: Option<PathBuf>,
    /// The client's certificate and its key.
    pub(super) identity: Option<(PathBuf, PathBuf)>,
    pub(super) is_verify_full: bool,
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

    /// What tells its tables from others in the same database.
    pub(in crate::journal::store) fn schema(&self) -> &str {
        self.search_path.as_deref().unwrap_or_default()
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
        // This comes before any parameter is named, since with a slip here the rest may be part of a password.
        if format!("postgres://{place}").parse::<Config>().is_err() {
            return Err(wrong("its host or port is not valid"));
        }
        let parameters = Parameters::parse(query).map_err(|problem| {
            StoreError::Location(format!("the Postgres URL is not usable: {problem}"))
        })?;
        let mut config: Config = format!("postgres://{place}?{}", parameters.for_driver.join("&"))
            .parse()
            .map_err(|_| wrong("a parameter after the ? is not valid"))?;
        if config.get_hosts().is_empty() {
            return Err(wrong("it names no host"));
        }
        if !parameters.options.is_empty() {
            config.options(parameters.options.join(" "));
        }
        let identity = match (parameters.certificate, parameters.key) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => {
                return Err(StoreError::Location(
                    "the Postgres URL is not usable: sslcert and sslkey go together, and a CA's file goes in sslrootcert"
                        .into(),
                ));
            }
        };
        let names_files = parameters.roots.is_some() || identity.is_some();
        config.ssl_mode(match parameters.tls_mode {
            None if is_local(&config) && !names_files => SslMode::Disable,
            Some(TlsMode::Disable) => SslMode::Disable,
            Some(TlsMode::Prefer) => SslMode::Prefer,
            None | Some(TlsMode::Require | TlsMode::VerifyFull) => SslMode::Require,
        });
        Ok(Self {
            config: Box::new(config),
            search_path: parameters.search_path,
            tls: Box::new(TlsSettings {
                roots: parameters.roots,
                identity,
                is_verify_full: parameters.tls_mode == Some(TlsMode::VerifyFull),
            }),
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

    fn with_query(query: &str) -> Result<PostgresUrl, StoreError> {
        format!("postgres://u:p@db.example:6543/app?{query}").parse()
    }

    #[test]
    fn what_hosted_services_print_is_taken_and_needs_tls() {
        for query in [
            "sslmode=require&channel_binding=require",
            "options=endpoint%3Dep-cool-123&sslmode=require",
            "pgbouncer=true&connect_timeout=15&pool_timeout=15&connection_limit=1",
            "sslmode=require&supa=base-pooler.x",
            "workaround=supabase-pooler.vercel",
            "sslmode=verify-full&sslrootcert=system&sslnegotiation=direct",
            "ssl=true",
            "schema=public&sslaccept=strict&statement_cache_size=0",
            "uselibpqcompat=true&sslmode=verify-ca&sslrootcert=ca.pem&sslcert=c.pem&sslkey=k.pem",
            "target_session_attrs=primary&gssencmode=disable&client_encoding=UTF8&keepalives_count=5",
        ] {
            let url = with_query(query).unwrap_or_else(|error| panic!("{query}: {error}"));
            assert_eq!(url.config.get_ssl_mode(), SslMode::Require, "{query}");
        }
    }

    #[test]
    fn a_parameter_that_is_refused_is_named() {
        for (query, words) in [
            ("sslmode=require&sslcrl=list.pem", "sslcrl is not supported"),
            ("sslpassword=hunter2", "sslpassword is not supported"),
            ("sslmode=no-verify", "sslmode must be"),
            ("sslaccept=accept_invalid_certs", "sslaccept must be"),
            ("gssencmode=require", "gssencmode must be"),
            ("connect_timeout=soon", "connect_timeout must be"),
            ("channel_binding=yes", "channel_binding must be"),
            ("sslcert=ca.pem", "sslcert and sslkey"),
            ("password=a&hunter2", "%26"),
        ] {
            let message = with_query(query).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
            assert!(!message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn the_search_path_is_taken_out_of_the_options() {
        for (query, path, options) in [
            ("options=-c%20search_path%3Dagents", "agents", None),
            (
                "options=-csearch_path=a,%5C%20b%20-c%20work_mem=8MB",
                "a, b",
                Some("-c work_mem=8MB"),
            ),
            (
                "options=endpoint%3Dep-1%20--search-path=agents",
                "agents",
                Some("endpoint=ep-1"),
            ),
            ("currentSchema=a,b", "a,b", None),
            ("schema=My%20Agents", "\"My Agents\"", None),
        ] {
            let url = with_query(query).unwrap();
            assert_eq!(url.search_path.as_deref(), Some(path));
            assert_eq!(url.config.get_options(), options);
        }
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
