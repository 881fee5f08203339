package pool

import "math/bits"

const minBlockSize = 512

// A sizeClass identifies a block size. Class 1 is minBlockSize, and each next class doubles it.
type sizeClass uint8

func (c sizeClass) size() int { return minBlockSize << (c - 1) }

// ceilClass returns the smallest class of at least size bytes.
func ceilClass(size int) sizeClass { return sizeClass(bits.Len(uint(max(size, 1)-1)/minBlockSize) + 1) }

// floorClass returns the largest class of at most size bytes, or 0 if there is none.
func floorClass(size int) sizeClass { return sizeClass(bits.Len(uint(size) / minBlockSize)) }

// A buddyAllocator splits a region into halves, and merges halves that are both free.
// Its metadata is on the Go heap, where no peer can write.
type buddyAllocator struct {
	rootClass sizeClass
	// largestFree is a binary tree with its root at index 1 and a node for each block. A node
	// holds the class of the largest free block within its block, or 0. The descendants of
	// an allocated block stay marked as free.
	largestFree []sizeClass
}

func newBuddyAllocator(rootClass sizeClass) buddyAllocator {
	b := buddyAllocator{rootClass, make([]sizeClass, 1<<rootClass)}
	for node := 1; node < len(b.largestFree); node++ {
		b.largestFree[node] = rootClass + 1 - sizeClass(bits.Len(uint(node)))
	}
	return b
}

func (b *buddyAllocator) hasFreeBlock(class sizeClass) bool { return b.largestFree[1] >= class }

// firstNode returns the node of the block of class at offset 0.
func (b *buddyAllocator) firstNode(class sizeClass) int { return 1 << (b.rootClass - class) }

// allocate returns the offset of the lowest free block of class, which must exist.
func (b *buddyAllocator) allocate(class sizeClass) int {
	node := 1
	for node < b.firstNode(class) {
		if node *= 2; b.largestFree[node] < class {
			node++
		}
	}
	b.updateNode(node, class, 0)
	return (node - b.firstNode(class)) * class.size()
}

// free frees the block of class at offset, which must be allocated.
func (b *buddyAllocator) free(offset int, class sizeClass) {
	b.updateNode(b.firstNode(class)+offset/class.size(), class, class)
}

// updateNode stores largestFree in node, whose block is of class, and updates node's ancestors.
func (b *buddyAllocator) updateNode(node int, class, largestFree sizeClass) {
	for ; node > 0 && b.largestFree[node] != largestFree; node, class = node/2, class+1 {
		b.largestFree[node] = largestFree
		if sibling := b.largestFree[node^1]; largestFree == class && sibling == class {
			largestFree++
		} else {
			largestFree = max(largestFree, sibling)
		}
	}
}
