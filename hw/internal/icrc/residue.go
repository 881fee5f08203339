package icrc

import "hash/crc32"

// A residue is the state of a CRC-32: a polynomial over GF(2), modulo the CRC polynomial,
// with x⁰ in bit 31. Each input byte is added to the low bits, and the sum is multiplied
// by x⁸.
type residue uint32

const (
	initial residue = 0xffffffff
	one     residue = 1 << 31
)

// advance returns r after n zero bytes. It works bit by bit and only builds tables.
func (r residue) advance(n int) residue {
	for range 8 * n {
		r = r>>1 ^ r&1*crc32.IEEE
	}
	return r
}

// A byteTable maps each value of a byte to its contribution to a later CRC state.
type byteTable [256]residue

// newByteTable returns the table for a byte that starts distance bytes before that state.
func newByteTable(distance int) (t byteTable) {
	for high := 1; high < len(t); high *= 2 {
		r := residue(high).advance(distance)
		for low := range high {
			t[high+low] = r ^ t[low]
		}
	}
	return t
}

// A fieldTable is a byteTable for a big-endian 16-bit value.
type fieldTable [2]byteTable

func newFieldTable(distance int) fieldTable {
	return fieldTable{newByteTable(distance), newByteTable(distance - 1)}
}

func (f *fieldTable) lookup(v uint16) residue { return f[0][v>>8] ^ f[1][byte(v)] }

// A wordTable is a byteTable for four bytes loaded little-endian.
type wordTable [4]byteTable

func (s *wordTable) lookup(w uint32) residue {
	return s[0][byte(w)] ^ s[1][byte(w>>8)] ^ s[2][byte(w>>16)] ^ s[3][w>>24]
}

// wordTables[i] is the table for a word that is followed by i more words.
var wordTables = func() (s [4]wordTable) {
	for word := range s {
		for i := range s[word] {
			s[word][i] = newByteTable(4*word + 4 - i)
		}
	}
	return s
}()

// update returns the state after hashing b. Unlike hash/crc32, it does not fall back to
// one byte at a time for short inputs such as headers, and b does not escape.
func (r residue) update(b []byte) residue {
	for ; len(b) >= 16; b = b[16:] {
		r = wordTables[0].lookup(le.Uint32(b[12:])) ^ wordTables[1].lookup(le.Uint32(b[8:])) ^
			wordTables[2].lookup(le.Uint32(b[4:])) ^ wordTables[3].lookup(le.Uint32(b)^uint32(r))
	}
	for ; len(b) >= 4; b = b[4:] {
		r = wordTables[0].lookup(le.Uint32(b) ^ uint32(r))
	}
	for _, v := range b {
		r = r.updateByte(v)
	}
	return r
}

func (r residue) updateByte(v byte) residue { return r>>8 ^ wordTables[0][3][byte(r)^v] }

// multiply returns the product of r and s.
func (r residue) multiply(s residue) residue {
	// Integer multiplication is carry-less on operands with only every fourth bit set: a
	// column sums at most eight ones, which fits in four bits.
	const m0, m1, m2, m3 = 0x1111111111111111, 0x2222222222222222, 0x4444444444444444, 0x8888888888888888
	a0, a1, a2, a3 := uint64(r)&m0, uint64(r)&m1, uint64(r)&m2, uint64(r)&m3
	b0, b1, b2, b3 := uint64(s)&m0, uint64(s)&m1, uint64(s)&m2, uint64(s)&m3
	p := (a0*b0^a1*b3^a2*b2^a3*b1)&m0 | (a0*b1^a1*b0^a2*b3^a3*b2)&m1 |
		(a0*b2^a1*b1^a2*b0^a3*b3)&m2 | (a0*b3^a1*b2^a2*b1^a3*b0)&m3
	// With x⁰ moved to bit 63, the low half is the multiple of x³² to reduce.
	p <<= 1
	return residue(p>>32) ^ wordTables[0].lookup(uint32(p))
}

// rewind is the inverse of advance: it returns the state n zero bytes before r.
func (r residue) rewind(n uint16) residue {
	return r.multiply(inversePowers[0][byte(n)]).multiply(inversePowers[1][n>>8])
}

// inversePowers[i][j] undoes j·256ⁱ zero bytes.
var inversePowers = func() (powers [2][256]residue) {
	// The CRC's polynomial is x·q + 1, which makes q the inverse of x.
	const inverseX residue = crc32.IEEE<<1&0xffffffff | 1
	step := one
	for range 8 {
		step = step.multiply(inverseX)
	}
	for i := range powers {
		power := one
		for j := range powers[i] {
			powers[i][j], power = power, power.multiply(step)
		}
		step = power
	}
	return powers
}()
