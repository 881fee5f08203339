package memcopy

import "github.com/dpeng/dpeng/ring"

func copyLong(dst, src []byte) { copy(dst, src) }

func copyBlocksWhileValid(_, _ []byte, _, _ *ring.Word32) (copiedLength int, isValid bool) {
	return 0, true
}
