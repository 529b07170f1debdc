//! Checks what a name resolves to. The check is the resolver itself, so the address checked is the one connected to.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

/// Turns a host name into addresses.
pub(crate) type Lookup =
    Arc<dyn Fn(String) -> BoxFuture<'static, io::Result<Vec<IpAddr>>> + Send + Sync>;

/// Which addresses a name may lead to.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Reach {
    /// An entry names the host, so it may be private. It may not be link-local, where clouds keep their credentials.
    Named,
    /// Only a wildcard matches, and whoever can make a subdomain chooses its address.
    PublicOnly,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct ForbiddenAddress(pub(super) String);

#[derive(Clone)]
pub(super) struct Resolver {
    pub(super) lookup: Option<Lookup>,
    pub(super) reach: Reach,
}

impl Resolver {
    pub(super) async fn addresses(
        &self,
        host: String,
    ) -> Result<Vec<IpAddr>, Box<dyn std::error::Error + Send + Sync>> {
        let found: Vec<_> = match &self.lookup {
            Some(lookup) => lookup(host.clone()).await?,
            None => tokio::net::lookup_host((host.as_str(), 0))
                .await?
                .map(|address| address.ip())
                .collect(),
        };
        let (usable, forbidden): (Vec<_>, Vec<_>) =
            found.into_iter().partition(|address| match self.reach {
                Reach::Named => !is_link_local(*address),
                Reach::PublicOnly => is_public(*address),
            });
        let problem = match (self.reach, forbidden.first()) {
            (Reach::PublicOnly, Some(address)) => {
                format!(
                    "{host} resolves to {address}, and a wildcard entry reaches only public addresses. \
                     Add an entry that names the host."
                )
            }
            (Reach::Named, Some(address)) if usable.is_empty() => {
                format!(
                    "{host} resolves to the link-local address {address}. \
                     Use that address in the URL, with an entry that spells it out."
                )
            }
            _ => return Ok(usable),
        };
        Err(ForbiddenAddress(problem).into())
    }
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let resolver = self.clone();
        Box::pin(async move {
            let addresses = resolver.addresses(name.as_str().to_owned()).await?;
            Ok(Box::new(
                addresses
                    .into_iter()
                    .map(|address| SocketAddr::new(address, 0)),
            ) as Addrs)
        })
    }
}

/// The IPv4 address that an IPv6 one stands for, when mapped or behind NAT64.
fn canonical(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    }
}

/// Two clouds keep their metadata service outside the link-local ranges, and those addresses count too.
fn is_link_local(address: IpAddr) -> bool {
    match canonical(address) {
        IpAddr::V4(v4) => v4.is_link_local() || v4.octets() == [100, 100, 100, 200],
        IpAddr::V6(v6) => {
            v6.is_unicast_link_local() || v6.segments() == [0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254]
        }
    }
}

/// By IANA's registries of special-purpose addresses.
fn is_public(address: IpAddr) -> bool {
    match canonical(address) {
        IpAddr::V4(v4) => {
            let reserved = matches!(
                v4.octets(),
                [0 | 224..=255, ..] | [100, 64..=127, ..] | [192, 0, 0, _] | [198, 18 | 19, ..]
            );
            !(reserved
                || v4.is_private()
                || v4.is_loopback()
                || v4.is_link_local()
                || v4.is_documentation())
        }
        IpAddr::V6(v6) => match v6.segments() {
            [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x2002, ..] => false,
            [first, ..] => (0x2000..0x3fff).contains(&first),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only resolves. Nothing here connects.
    async fn resolves(reach: Reach, answers: &[&str]) -> Option<usize> {
        let answers: Vec<IpAddr> = answers
            .iter()
            .map(|address| address.parse().unwrap())
            .collect();
        let lookup: Lookup = Arc::new(move |_| Box::pin(std::future::ready(Ok(answers.clone()))));
        Resolver {
            lookup: Some(lookup),
            reach,
        }
        .addresses("a.test".into())
        .await
        .ok()
        .map(|addresses| addresses.len())
    }

    #[tokio::test]
    async fn a_wildcard_host_resolves_only_to_public_addresses() {
        assert_eq!(
            resolves(Reach::PublicOnly, &["93.184.216.34", "2606:2800:220:1::1"]).await,
            Some(2)
        );
        for private in [
            "127.0.0.1",
            "10.1.2.3",
            "172.16.0.1",
            "192.168.0.1",
            "169.254.0.9",
            "100.64.0.1",
            "0.0.0.0",
            "::1",
            "fd00::1",
            "::ffff:10.0.0.1",
            "64:ff9b::a00:1",
            "2002:a00:1::",
        ] {
            assert_eq!(
                resolves(Reach::PublicOnly, &["93.184.216.34", private]).await,
                None,
                "{private}"
            );
        }
    }

    #[tokio::test]
    async fn a_named_host_never_resolves_to_a_link_local_address() {
        assert_eq!(
            resolves(Reach::Named, &["10.1.2.3", "fd00::1", "fe80::1"]).await,
            Some(2)
        );
        for link_local in [
            "169.254.0.9",
            "fe80::1",
            "::ffff:169.254.0.9",
            "64:ff9b::169.254.0.9",
        ] {
            assert_eq!(
                resolves(Reach::Named, &[link_local]).await,
                None,
                "{link_local}"
            );
        }
    }
}
