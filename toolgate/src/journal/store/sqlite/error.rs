//! What went wrong with SQLite, and what to do about it.

use rusqlite::ErrorCode;

use crate::journal::StoreError;

/// This is no `From`, which would make rusqlite's version part of the public API.
pub(super) fn of_driver(error: rusqlite::Error) -> StoreError {
    let fix = match error.sqlite_error_code() {
        Some(ErrorCode::DiskFull) => "free some disk space",
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
            "close the program that holds its write lock"
        }
        Some(ErrorCode::ReadOnly | ErrorCode::CannotOpen | ErrorCode::PermissionDenied) => {
            "make the file and its folder writable"
        }
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
            "check the path, or restore the file from a backup"
        }
        _ => "check the disk and its free space",
    };
    StoreError::database(error, fix)
}
