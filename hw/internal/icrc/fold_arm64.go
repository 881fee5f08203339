package icrc

// foldLong consumes nothing on arm64, where hash/crc32 hashes the whole input.
func (r residue) foldLong(_, _ []byte) (residue, int) { return r, 0 }
