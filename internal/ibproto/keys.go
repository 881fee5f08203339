package ibproto

const (
	pkeyFullMember = 1 << 15
	qkeyControlled = 1 << 31
)

// IsValidPKey reports whether pkey names a partition: its low 15 bits are not zero.
func IsValidPKey(pkey uint16) bool { return pkey&^pkeyFullMember != 0 }

// PKeysMatch reports whether QPs with the P_Keys a and b may communicate: both are in the
// same valid partition, and at least one is a full member.
func PKeysMatch(a, b uint16) bool {
	partition := a &^ pkeyFullMember
	return partition != 0 && partition == b&^pkeyFullMember && (a|b)&pkeyFullMember != 0
}

// SendQKey returns the Q_Key that a UD send carries: request, the work request's, unless
// it has bit 31 set; otherwise own, the QP's.
func SendQKey(request, own uint32) uint32 {
	if request&qkeyControlled != 0 {
		return own
	}
	return request
}
