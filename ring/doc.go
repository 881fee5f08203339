// Package ring provides the rings, doorbells and memory barriers under the data path.
// It knows nothing of RDMA.
//
//   - [Producer] and [Consumer] are the two sides of an SPSC ring in memory that two
//     processes share. The producer reserves space, writes a record and publishes it; the
//     consumer polls for the record, reads it in place and releases it.
//   - A [Doorbell] tells a device that its rings have new entries.
//   - [Word32], [Word64] and [MemoryBarrier] order accesses to mapped memory.
package ring

// CacheLine is the size of a cache line, and the alignment of an SPSC ring's records.
const CacheLine = 64
