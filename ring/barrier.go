package ring

// MemoryBarrier orders earlier loads before later loads, and earlier stores before later
// stores, in memory that CPUs share.
func MemoryBarrier()

// storeRelease stores after every earlier access, as seen by CPUs and devices.
//
//go:noescape
func storeRelease(p *uint32, v uint32)

// storeMMIO writes a register in write-combining memory with one non-atomic store, fenced
// on both sides. An atomic store would also read the register on amd64, and would stay in
// the write-combining buffer on arm64.
//
//go:noescape
func storeMMIO(reg *uint64, v uint64)

// storeMMIO32 is storeMMIO for 32 bits.
//
//go:noescape
func storeMMIO32(reg *uint32, v uint32)

// orderDeviceStores keeps earlier stores ahead of later ones in memory that a
// device reads.
func orderDeviceStores()

// orderDeviceLoads keeps earlier loads ahead of later ones in memory that a
// device writes.
func orderDeviceLoads()
