//! Which tier holds a key.

mod sliding_window;
