//! A column of numbers, with a decimal point or a decimal comma.

use serde::Deserialize;

#[derive(Clone, Copy, Deserialize)]
pub enum DecimalMark {
    #[serde(rename = ".")]
    Point,
    #[serde(rename = ",")]
    Comma,
}

impl DecimalMark {
    /// Reads a number of zero or more, whose thousands may be set apart.
    pub fn read(self, text: &str) -> Option<f64> {
        let (mark, other) = if matches!(self, Self::Point) { ('.', ',') } else { (',', '.') };
        let (whole, fraction) = text.split_once(mark).unwrap_or((text, ""));
        let groups: Vec<_> = whole.split([other, ' ', '\u{a0}', '\u{202f}', '\'', '’']).collect();
        if let [first, middle @ .., last] = &groups[..] {
            // In India, the groups before the last have two digits.
            let regular = last.len() == 3 && middle.iter().all(|it| matches!(it.len(), 2 | 3));
            if !regular || !(1..=3).contains(&first.len()) || first.starts_with('0') {
                return None;
            }
        }
        let digits = groups.concat() + if fraction.is_empty() { "" } else { "." } + fraction;
        digits.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
    }
}

pub fn is_number(text: &str) -> bool {
    DecimalMark::Point.read(text).or(DecimalMark::Comma.read(text)).is_some()
}

/// Reads all `cells` by the one mark that suits them all. An error has its cell's place.
pub fn read(cells: &[&str], mark: Option<DecimalMark>) -> Result<Vec<f64>, (usize, String)> {
    let by = |mark: DecimalMark| -> Result<Vec<f64>, usize> {
        cells.iter().enumerate().map(|(place, cell)| mark.read(cell).ok_or(place)).collect()
    };
    let fail = |place: usize| match cells[place] {
        cell if is_number(cell) => {
            (place, format!("{cell:?} has another decimal mark than the rest"))
        }
        cell => (place, format!("{cell:?} is not a plain number of zero or more")),
    };
    if let Some(mark) = mark {
        return by(mark).map_err(fail);
    }
    match (by(DecimalMark::Point), by(DecimalMark::Comma)) {
        (Ok(point), Ok(comma)) => match point.iter().zip(&comma).position(|(a, b)| a != b) {
            None => Ok(point),
            Some(at) => {
                let (cell, point, comma) = (cells[at], point[at], comma[at]);
                let fix = r#"set `decimal` under [traffic] to "." or ",""#;
                Err((at, format!("{cell:?} may be {point} or {comma}: {fix}")))
            }
        },
        (Ok(numbers), Err(_)) | (Err(_), Ok(numbers)) => Ok(numbers),
        (Err(one), Err(other)) => Err(fail(one.max(other))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_plain_cell_settles_the_column() {
        for cells in [["1,234", "0.5"], ["1.234", "0,5"], ["1 234", ",5"], ["1.234E+03", "5e-1"]] {
            assert_eq!(read(&cells, None), Ok(vec![1234.0, 0.5]), "{cells:?}");
        }
        assert_eq!(read(&["1.234", "0.500"], None), Ok(vec![1.234, 0.5]));
        assert_eq!(read(&["1.234"], Some(DecimalMark::Comma)), Ok(vec![1234.0]));
    }

    #[test]
    fn the_doubtful_cell_is_named() {
        for cells in [["7", "1.234"], ["1.5", "1,5"], ["1", "-1"], ["1", "1.2 K"], ["1", "inf"]] {
            assert_eq!(read(&cells, None).unwrap_err().0, 1, "{cells:?}");
        }
    }
}
