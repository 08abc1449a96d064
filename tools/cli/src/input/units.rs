//! Quantities as people type them. Each needs its unit: a bare 500 might be seconds or milliseconds.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::de::{Deserialize, Deserializer, Error, Visitor};

/// Hands a string, or a number as its digits, to `T`'s parser.
pub fn from_text<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(
    deserializer: D,
) -> Result<T, D::Error> {
    struct Text<T>(std::marker::PhantomData<T>);
    impl<T: FromStr<Err = String>> Visitor<'_> for Text<T> {
        type Value = T;

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("a number or a string")
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
            text.replace(['\u{a0}', '\u{202f}'], " ").trim().parse().map_err(E::custom)
        }

        fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }

        fn visit_f64<E: Error>(self, number: f64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
    }
    deserializer.deserialize_any(Text(std::marker::PhantomData))
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number| (0.0..1e15).contains(number)).map(f64::abs)
}

fn seconds(text: &str) -> Option<f64> {
    let seconds = rewarm::parse_duration(text).ok()?.as_secs_f64();
    // A capital M is a month to the parser, and a slip to everyone else.
    (seconds <= 7.0 * 86400.0).then_some(seconds)
}

fn bytes(text: &str) -> Option<f64> {
    rewarm::parse_size(text).ok().map(|bytes| bytes as f64)
}

fn bytes_per_second(text: &str) -> Option<f64> {
    let size = text.strip_suffix("/s").or(text.strip_suffix("ps"))?.trim_end();
    let rate = match size.strip_suffix("bit").or(size.strip_suffix('b')) {
        // "gb/s" is typed for both bits and bytes.
        Some(_) if size.ends_with("gb") || size.ends_with("mb") => return None,
        Some(bits) => bytes(bits)? / 8.0,
        None => bytes(size.strip_suffix('B')?)?,
    };
    (rate > 0.0).then_some(rate)
}

fn share(text: &str) -> Option<f64> {
    number(text.strip_suffix('%')?).filter(|&percent| percent <= 100.0).map(|it| it / 100.0)
}

fn rounded(value: f64) -> f64 {
    format!("{value:.5e}").parse().unwrap_or(value)
}

macro_rules! quantity {
    ($(#[$doc:meta])* $name:ident, $parse:ident, $needs_unit:literal, $kind:literal, $like:literal, $show:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub struct $name(pub f64);

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                if $needs_unit && number(text).is_some_and(|number| number > 0.0) {
                    return Err(format!("{text} has no unit: write it like {}", $like));
                }
                let zero = (text == "0" && stringify!($name) != "Rate").then_some(0.0);
                let value = zero.or_else(|| $parse(text)).map(Self);
                value.ok_or_else(|| format!("{text:?} is not {}: write it like {}", $kind, $like))
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                from_text(deserializer)
            }
        }

        impl Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                let show: fn(f64) -> String = $show;
                formatter.write_str(&show(self.0))
            }
        }
    };
}

quantity!(
    /// A price or a count, whose unit is in its key.
    Amount, number, false, "a plain number of zero or more", "4.25, with a point and no symbol",
    |amount| rounded(amount).to_string()
);
quantity!(
    /// A time.
    Seconds, seconds, true, "a time of up to a week", r#""500ms", "1.5s" or "5m""#,
    |seconds| match seconds {
        0.0 => "0 s".into(),
        ..1.0 => format!("{} ms", (seconds * 1e4).round() / 10.0),
        ..10.0 => format!("{} s", (seconds * 100.0).round() / 100.0),
        ..600.0 => format!("{} s", (seconds * 10.0).round() / 10.0),
        ..7200.0 => format!("{} min", (seconds / 6.0).round() / 10.0),
        _ => format!("{} h", (seconds / 360.0).round() / 10.0),
    }
);
quantity!(
    /// A size.
    Bytes, bytes, true, "a size", r#""140GB" or "320KiB""#,
    |bytes| bytesize::ByteSize(bytes as u64).display().si().to_string()
);
quantity!(
    /// Bytes a second, above zero.
    Rate, bytes_per_second, true, "a rate", r#""2.5 GB/s" or "10 Gbit/s""#,
    |rate| format!("{}/s", Bytes(rate))
);
quantity!(
    /// A share from 0 to 1, typed in percent.
    Share, share, true, "a share from 0% to 100%", r#""30%" or "99.9%""#,
    |share| format!("{}%", (share * 1e5).round() / 1e3)
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_as_people_type_them() {
        for text in ["1 Gbit/s", "1Gbps", "1 Gb/s", "125 MB/s", "125MBps", "0.125 GB/s"] {
            assert_eq!(text.parse(), Ok(Rate(125e6)), "{text}");
        }
        for text in ["90s", "90 s", "1.5m", "1m 30s", "90000 ms", "1.5 minutes"] {
            assert_eq!(text.parse(), Ok(Seconds(90.0)), "{text}");
        }
        assert_eq!("25 %".parse(), Ok(Share(0.25)));
        assert_eq!("0".parse(), Ok(Seconds(0.0)));
    }

    #[test]
    fn what_could_mean_two_things_is_refused() {
        assert!("500".parse::<Seconds>().unwrap_err().contains("no unit"));
        assert!("0.3".parse::<Share>().unwrap_err().contains("no unit"));
        assert!("140".parse::<Bytes>().unwrap_err().contains("no unit"));
        assert!("5M".parse::<Seconds>().is_err() && "101%".parse::<Share>().is_err());
        for text in ["1 gb/s", "1 G/s", "1 GB", "0", "0 GB/s", "1,500 MB/s"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
        for text in ["-1", "NaN", "inf", "4,00", "$4"] {
            assert!(text.parse::<Amount>().is_err(), "{text}");
        }
    }
}
