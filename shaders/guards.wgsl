// On a guarded device, every index into a buffer or into workgroup memory passes through `guarded`, and every thread
// calls `report` as it ends. An index outside the part that the host worked out is reported as check 0.

var<private> strayed: bool;
var<private> stray: u32;

fn guarded(index: u32, start: u32, end: u32) -> u32 {
    stray = select(index, stray, strayed);
    strayed |= index - start >= end - start;
    return index;
}

fn report() { checked(u32(strayed), stray, 1u, 0u); }
