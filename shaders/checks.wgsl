// Checks of the indices that a program gives. Each has two words of `status`, which the host reads after the run.

// `index` if it is below `limit`. Otherwise the check is reported as failed, with the index as it was given.
fn checked(index: u32, given: u32, limit: u32, check: u32) -> u32 {
    if index < limit { return index; }
    atomicStore(&status[2u * check], 1u);
    atomicStore(&status[2u * check + 1u], given);
    return 0u;
}
