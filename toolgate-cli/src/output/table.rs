//! Rows in aligned columns.

use std::fmt::Display;

use toolgate::visible;

/// A table of `N` columns, which iterates over its lines. No cell is ever cut short.
pub(crate) struct Table<const N: usize> {
    rows: Vec<[String; N]>,
    if_empty: &'static str,
}

impl<const N: usize> Table<N> {
    /// `if_empty` is printed in place of a table with no rows.
    pub(crate) fn new(headings: [&str; N], if_empty: &'static str) -> Self {
        Self {
            rows: vec![headings.map(str::to_owned)],
            if_empty,
        }
    }

    pub(crate) fn row(&mut self, cells: [&dyn Display; N]) {
        self.rows.push(cells.map(|cell| visible(&cell.to_string())));
    }
}

impl<const N: usize> IntoIterator for Table<N> {
    type Item = String;
    type IntoIter = std::vec::IntoIter<String>;

    fn into_iter(self) -> Self::IntoIter {
        if self.rows.len() == 1 {
            return vec![self.if_empty.to_owned()].into_iter();
        }
        // One long cell pushes its own row out, and leaves the others as they are.
        const WIDEST: usize = 60;
        let width = |column: usize| {
            self.rows
                .iter()
                .map(|row| row[column].chars().count().min(WIDEST))
                .max()
        };
        let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
        let line = |row: &[String; N]| {
            let cells = row
                .iter()
                .zip(widths)
                .map(|(cell, width)| format!("{cell:width$}  "));
            cells.collect::<String>().trim_end().to_owned()
        };
        self.rows.iter().map(line).collect::<Vec<_>>().into_iter()
    }
}

/// Lines of a label and a value, with the values aligned.
pub(crate) fn fields(fields: Vec<(&str, String)>) -> Vec<String> {
    let width = fields
        .iter()
        .map(|(label, _)| label.len())
        .max()
        .unwrap_or(0);
    fields
        .into_iter()
        .map(|(label, value)| format!("{label:width$}  {value}"))
        .collect()
}

/// The start of an id, which every command takes in place of the whole.
pub(crate) fn short(id: impl Display) -> String {
    format!("{id:.13}")
}
