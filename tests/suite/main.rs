//! Tests that drive the real binary, one module a topic. They are one program, so they link once.

mod isolation;
