//! LM
