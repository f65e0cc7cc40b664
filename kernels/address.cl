// address: where a buffer lies in the device's memory. Runs in one item.
__kernel void address(__global uchar *buffer, __global ulong *addresses, uint index) {
    addresses[index] = (ulong)buffer;
}
