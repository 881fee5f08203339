package hw

// Counters are a port's totals since its device was opened.
type Counters struct {
	PacketsSent     uint64
	PacketsReceived uint64

	Retransmits uint64 // packets retransmitted
	Timeouts    uint64 // acknowledgement timeouts
	Duplicates  uint64 // duplicate request packets
	OutOfOrder  uint64 // packets received after a PSN gap
	RNRNAKs     uint64 // sent because no receive was posted
	Refused     uint64 // requests rejected as invalid, or for their key, bounds or access flags
	Congestion  uint64 // notifications received

	// Packets dropped, by cause.
	SendFailed  uint64 // the send system call failed
	BadICRC     uint64
	Malformed   uint64
	NoQP        uint64 // none of that number and type is receiving
	WrongSource uint64 // not from the connected peer
	BadPKey     uint64
	BadQKey     uint64
	NoReceive   uint64 // UC and UD only
}
