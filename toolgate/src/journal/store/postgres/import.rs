//! Fills an empty table with another store's rows.

use super::transaction::Transaction;
use crate::journal::StoreError;
use crate::journal::store::sql::{Row, Sql, params};

/// A table that exists, is empty, and is locked until the transaction ends.
pub(in crate::journal::store) struct EmptyTable {
    pub(in crate::journal::store) name: String,
    columns: Vec<Column>,
}

struct Column {
    name: String,
    type_name: String,
    /// It numbers new rows by itself.
    is_identity: bool,
}

impl Column {
    fn read(mut row: Row) -> Result<Self, StoreError> {
        Ok(Self {
            name: row.text()?,
            type_name: row.text()?,
            is_identity: row.flag()?,
        })
    }
}

impl EmptyTable {
    /// Its columns' names with commas between them, in the order that [`Transaction::import`] takes.
    pub(in crate::journal::store) fn column_list(&self) -> String {
        let names: Vec<_> = self
            .columns
            .iter()
            .map(|column| column.name.as_str())
            .collect();
        names.join(", ")
    }
}

impl Transaction<'_> {
    pub(in crate::journal::store) fn lock_empty_table(
        &mut self,
        name: String,
    ) -> Result<EmptyTable, StoreError> {
        // The name comes from a file, and reaches a statement only if this database has such a table.
        if !self.has_table(&name)? {
            return Err(StoreError::damaged(format!(
                "toolgate has no table {name:?}"
            )));
        }
        self.execute(&format!("LOCK TABLE {name} IN EXCLUSIVE MODE"), &[])?;
        if self
            .first(&format!("SELECT 1 FROM {name} LIMIT 1"), &[])?
            .is_some()
        {
            return Err(StoreError::Refused(format!(
                "the Postgres store has rows in {name} already; copy into a new database or schema, before any worker uses it"
            )));
        }
        let rows = self.query(
            "SELECT attname, format_type(atttypid, NULL), attidentity <> '' FROM pg_attribute
             WHERE attrelid = to_regclass(?1::text) AND attnum > 0 AND NOT attisdropped",
            params![&name],
        )?;
        let columns = rows
            .into_iter()
            .map(Column::read)
            .collect::<Result<_, _>>()?;
        Ok(EmptyTable { name, columns })
    }

    /// Inserts the columns of `rows` that have not been read.
    pub(in crate::journal::store) fn import(
        &mut self,
        table: &EmptyTable,
        rows: &[Row],
    ) -> Result<(), StoreError> {
        let numbered = table.columns.iter().zip(1..);
        let arrays: Vec<_> = numbered
            .map(|(column, number)| format!("${number}::{}[]", column.type_name))
            .collect();
        let statement = format!(
            "INSERT INTO {} ({}) SELECT * FROM unnest({})",
            table.name,
            table.column_list(),
            arrays.join(", ")
        );
        let rows: Vec<Vec<_>> = rows.iter().map(|row| row.rest().collect()).collect();
        self.query_with_arrays(&statement, &rows)?;
        Ok(())
    }

    /// Has new rows numbered after the imported ones, which brought their own numbers.
    pub(in crate::journal::store) fn finish_import(
        &mut self,
        table: &EmptyTable,
    ) -> Result<(), StoreError> {
        let name = &table.name;
        for column in table.columns.iter().filter(|column| column.is_identity) {
            let key = &column.name;
            let statement = format!(
                "SELECT setval(pg_get_serial_sequence('{name}', '{key}'), MAX({key})) FROM {name}"
            );
            self.execute(&statement, &[])?;
        }
        Ok(())
    }
}
