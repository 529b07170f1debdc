//! What went wrong with Postgres, and what to do about it.

use std::error::Error;
use std::io;

use deadpool_postgres::{HookError, PoolError, TimeoutType};

use crate::journal::StoreError;

const UNREACHABLE: &str =
    "check that Postgres is running, and that this machine can reach the URL's host and port";

fn failure(problem: impl Into<String>, fix: &'static str) -> StoreError {
    StoreError::database(io::Error::other(problem.into()), fix)
}

pub(super) fn timed_out() -> StoreError {
    failure("Postgres did not answer in time", UNREACHABLE)
}

pub(super) fn of_driver(error: tokio_postgres::Error) -> StoreError {
    // The server's detail is left out, since it quotes rows.
    if let Some(refusal) = error.as_db_error() {
        let fix = match refusal.code().code() {
            "28000" | "28P01" => "check the URL's user and password, and the server's pg_hba.conf",
            "3D000" => "create the database, or correct its name in the URL",
            "3F000" | "42501" => {
                "grant the role its rights on the tables, and CREATE on the schema for its first start"
            }
            "08P01" if refusal.message().contains("startup parameter") => {
                "take `options` out of the URL, since the pooler passes none on, and use ALTER ROLE .. SET"
            }
            "25006" => {
                "point the URL at the primary, not at a standby; a hosted database also turns read-only when its disk is full"
            }
            "53100" => "free some space on the server's disk",
            "53300" => "raise max_connections, or run fewer processes",
            "22021" => "remove the NUL character from the name or id",
            "40P01" | "55P03" | "57014" => {
                "try again, and look for a session that holds locks on toolgate's tables"
            }
            "57P01" | "57P02" | "57P03" => "try again once the server is up",
            _ => "see the server's log",
        };
        return failure(format!("Postgres said: {}", refusal.message()), fix);
    }
    let causes = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
    let problem = causes
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ");
    let fix = if problem.contains("TLS") {
        "give the server a certificate for its host name, and name its file or its CA's with sslrootcert=; \
         sslmode=disable sends everything in the clear"
    } else if problem.contains("password") {
        "put the password in the URL"
    } else {
        UNREACHABLE
    };
    failure(problem, fix)
}

pub(super) fn of_pool(error: PoolError) -> StoreError {
    match error {
        PoolError::Backend(error) | PoolError::PostCreateHook(HookError::Backend(error)) => {
            of_driver(error)
        }
        PoolError::PostCreateHook(HookError::Message(problem)) => {
            StoreError::Location(problem.into_owned())
        }
        PoolError::Timeout(TimeoutType::Wait) => failure(
            "no connection to Postgres came free in time",
            "check the server's health and load",
        ),
        _ => timed_out(),
    }
}
