//! Who a request is from.

use std::ops::Deref;

use axum::http::StatusCode;
use toolgate::journal::{Bearer, Role, SignIn, Token};
use toolgate::record::{Choice, KnownBy};
use toolgate::{Answer, PendingCall, Store};

use crate::serve::Shared;
use crate::serve::problem::Problem;

/// Someone with a name, a role, groups and perhaps a tenant, from a token or from an identity provider.
pub(in crate::serve) struct Identity {
    rights: Token,
    pub(in crate::serve) known_by: KnownBy,
    /// What else an identity provider calls them, the most readable first. They may have chosen these themselves, so
    /// an alias only ever takes a right away.
    aliases: Vec<String>,
}

impl Identity {
    /// What to greet them by.
    pub(in crate::serve) fn display_name(&self) -> &str {
        self.aliases.first().unwrap_or(&self.name)
    }

    /// A plain answer of theirs.
    pub(in crate::serve) fn answer(&self, choice: Choice) -> Answer {
        Answer::new(choice, &self.name)
            .groups(&self.groups)
            .known_by(self.known_by)
    }

    /// Whether they may change what holds for every tenant.
    pub(in crate::serve) fn is_operator(&self) -> bool {
        self.role.includes(Role::Admin) && self.tenant.is_none()
    }

    /// Fails if they may not approve a call because it is their own, under another of their names.
    pub(in crate::serve) fn check_not_own(&self, call: &PendingCall) -> Result<(), Problem> {
        match self.aliases.iter().find(|alias| call.is_actor(alias)) {
            Some(alias) if call.needs_other_person => Err(Problem::new(
                StatusCode::FORBIDDEN,
                format_args!(
                    "the policy forbids {alias} to approve their own run; ask someone else"
                ),
            )),
            _ => Ok(()),
        }
    }
}

impl Shared {
    /// The store as this visitor may see it, with their changes under their name. Handlers use no other.
    pub(in crate::serve) fn store_for(&self, visitor: &Identity) -> Store {
        let store = self.store.acting_as(&visitor.name, visitor.known_by);
        match &visitor.tenant {
            Some(tenant) => store.for_tenant(tenant),
            None => store,
        }
    }
}

impl Deref for Identity {
    type Target = Token;

    fn deref(&self) -> &Token {
        &self.rights
    }
}

impl From<Token> for Identity {
    fn from(rights: Token) -> Self {
        Self {
            rights,
            known_by: KnownBy::Token,
            aliases: Vec::new(),
        }
    }
}

impl From<SignIn> for Identity {
    fn from(sign_in: SignIn) -> Self {
        match sign_in.bearer {
            Bearer::Token(_) => sign_in.rights.into(),
            Bearer::Person(person) => Self {
                rights: sign_in.rights,
                known_by: KnownBy::SingleSignOn,
                aliases: person.aliases,
            },
        }
    }
}
