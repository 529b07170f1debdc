//! The key that a store's handle signs with, and the keys that it believes.

use std::future::Future;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::RwLock;

use super::seal::Certificate;
use super::{KeyError, PublicKey, SigningKey, TrustedKeys};
use crate::record::Timestamp;

/// The variable that lists the keys whose approvals count.
pub const APPROVER_KEYS_VARIABLE: &str = "TOOLGATE_APPROVER_KEYS";
const WORKING_KEY_TERM: Duration = Duration::from_secs(3600);
/// A working key is replaced this many times in its term, so that a key service can be down for a while.
const RENEWALS_IN_A_TERM: u32 = 6;

/// A key service, such as a KMS or an HSM, that holds an Ed25519 key and never gives it out.
///
/// toolgate makes a working key in memory, has the service certify it for an hour, and replaces it every ten minutes.
/// So no call waits for the service, and a verifier needs only the service's public key.
///
/// ```
/// use toolgate::journal::{KeyError, PublicKey, Signer};
/// # struct Client;
/// # impl Client { async fn sign_ed25519(&self, _: &[u8]) -> std::io::Result<Vec<u8>> { Ok(Vec::new()) } }
///
/// struct Kms { client: Client, key: PublicKey }
///
/// impl Signer for Kms {
///     fn public_key(&self) -> PublicKey {
///         self.key
///     }
///
///     async fn sign(&self, message: &[u8]) -> Result<Vec<u8>, KeyError> {
///         self.client.sign_ed25519(message).await.map_err(KeyError::new)
///     }
/// }
/// ```
pub trait Signer: Send + Sync + 'static {
    /// The public half of its key.
    fn public_key(&self) -> PublicKey;

    /// The 64 bytes of its Ed25519 signature over `message`.
    fn sign(&self, message: &[u8]) -> impl Future<Output = Result<Vec<u8>, KeyError>> + Send;

    /// How long each working key is certified for.
    fn term(&self) -> Duration {
        WORKING_KEY_TERM
    }
}

/// Has a new working key certified, from the given time on.
type Certify = dyn Fn(Timestamp) -> BoxFuture<'static, Result<SigningKey, KeyError>> + Send + Sync;

/// A [`Signer`] of any type.
pub(crate) struct AnySigner {
    certify: Box<Certify>,
    term: Duration,
}

impl AnySigner {
    pub(crate) fn new(signer: impl Signer) -> Self {
        let term = signer.term();
        let signer = Arc::new(signer);
        let certify = move |now: Timestamp| -> BoxFuture<'static, _> {
            let signer = signer.clone();
            Box::pin(async move {
                let key = SigningKey::generate()?;
                let expires_at = now.plus(term);
                let statement = Certificate::statement(key.public_key(), expires_at);
                let signature = signer.sign(&statement).await?;
                let certificate = Certificate::new(
                    key.public_key(),
                    signer.public_key(),
                    expires_at,
                    &signature,
                )?;
                Ok(key.certified(certificate))
            })
        };
        Self {
            certify: Box::new(certify),
            term,
        }
    }

    /// Gets the first working key, and keeps replacing it for as long as it is in use.
    pub(super) async fn start(
        self,
        now: impl Fn() -> Timestamp + Send + 'static,
    ) -> Result<OwnKey, KeyError> {
        let first = (self.certify)(now()).await?;
        let own = OwnKey::given(first);
        tokio::spawn(self.renew(Arc::downgrade(&own.current), now));
        Ok(own)
    }

    async fn renew(self, current: Weak<RwLock<SigningKey>>, now: impl Fn() -> Timestamp) {
        let interval = self.term / RENEWALS_IN_A_TERM;
        loop {
            tokio::time::sleep(interval).await;
            let Some(current) = current.upgrade() else {
                return;
            };
            let renewed = tokio::time::timeout(interval, (self.certify)(now())).await;
            match renewed.unwrap_or_else(|_| Err(KeyError::new("it gave no answer"))) {
                Ok(key) => *current.write() = key,
                Err(error) => {
                    tracing::error!("the signer did not certify a new working key: {error}")
                }
            }
        }
    }
}

/// The key that signs. A signer replaces it from time to time.
#[derive(Clone)]
pub(crate) struct OwnKey {
    current: Arc<RwLock<SigningKey>>,
    /// Whoever can write beside the database may have put it there.
    is_from_key_file: bool,
}

impl OwnKey {
    pub(crate) fn given(key: SigningKey) -> Self {
        Self {
            current: Arc::new(RwLock::new(key)),
            is_from_key_file: false,
        }
    }

    pub(super) fn from_key_file(key: SigningKey) -> Self {
        Self {
            is_from_key_file: true,
            ..Self::given(key)
        }
    }

    pub(crate) fn current(&self) -> SigningKey {
        self.current.read().clone()
    }
}

/// None of these ever comes from the store.
#[derive(Clone, Default)]
pub(crate) struct Keys {
    pub(crate) own: Option<OwnKey>,
    /// Other processes' keys.
    pub(crate) others: TrustedKeys,
    /// If there are any, only these can approve a call or make a token.
    pub(crate) approvers: TrustedKeys,
}

impl Keys {
    pub(crate) fn from_env() -> Result<Self, KeyError> {
        Ok(Self {
            own: SigningKey::from_env()?.map(OwnKey::given),
            others: TrustedKeys::from_env()?,
            approvers: TrustedKeys::from_variable(APPROVER_KEYS_VARIABLE)?,
        })
    }

    /// These, with what `more` adds. Its own key takes the place of this one's.
    pub(super) fn with(&self, more: &Self) -> Self {
        let mut keys = self.clone();
        keys.others.extend(more.others.keys().iter().copied());
        keys.approvers.extend(more.approvers.keys().iter().copied());
        if let Some(own) = &more.own {
            let replaced = keys.own.replace(own.clone());
            let replaced = replaced.filter(|replaced| !replaced.is_from_key_file);
            keys.others
                .extend(replaced.map(|replaced| replaced.current().public_key()));
        }
        keys
    }

    /// Every key whose seals count.
    pub(crate) fn trusted(&self) -> TrustedKeys {
        let mut keys = self.others.clone();
        keys.extend(self.approvers.keys().iter().copied());
        keys.extend(self.own.as_ref().map(|own| own.current().public_key()));
        keys
    }

    /// The keys whose approvals count.
    pub(super) fn approving(&self) -> TrustedKeys {
        if self.approvers.keys().is_empty() {
            self.trusted()
        } else {
            self.approvers.clone()
        }
    }
}
