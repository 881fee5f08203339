package memcopy

// copyStream copies one or more whole lines to an aligned dst with non-temporal
// stores, and orders them before later stores.
//
//go:noescape
func copyStream(dst, src []byte)
