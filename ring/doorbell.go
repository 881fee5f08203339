package ring

// A Doorbell is a register that notifies a device of new entries in its rings.
type Doorbell struct {
	reg     []byte
	handler func(uint64)
}

// NewMappedDoorbell returns the doorbell whose register is mapped at reg.
func NewMappedDoorbell(reg []byte) Doorbell { return Doorbell{reg: reg} }

// NewSoftwareDoorbell returns a doorbell for a software device. Each Ring calls handler on
// the calling goroutine.
func NewSoftwareDoorbell(handler func(uint64)) Doorbell { return Doorbell{handler: handler} }

// Ring stores v in native byte order, after every earlier store.
func (d Doorbell) Ring(v uint64) {
	if d.handler != nil {
		d.handler(v)
		return
	}
	storeMMIO(At64(d.reg).ptr(), v)
}

// Ring32 is Ring for a register of 32 bits.
func (d Doorbell) Ring32(v uint32) {
	if d.handler != nil {
		d.handler(uint64(v))
		return
	}
	storeMMIO32(At32(d.reg).ptr(), v)
}

// Release is a store barrier for a device that prefetches ring entries. Call it after
// writing the entries, and before the relaxed stores that set their ownership bits. It does
// nothing on a software doorbell.
func (d Doorbell) Release() {
	if d.handler == nil {
		orderDeviceStores()
	}
}

// Acquire is the barrier between loading an entry's ownership word atomically
// and reading the rest of what the doorbell's device wrote.
func (d Doorbell) Acquire() {
	if d.handler == nil {
		orderDeviceLoads()
	}
}
