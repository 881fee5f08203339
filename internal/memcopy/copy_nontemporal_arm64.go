package memcopy

func copyStream(dst, src []byte) { copy(dst, src) }
