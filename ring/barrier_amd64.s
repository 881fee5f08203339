#include "textflag.h"

// x86-64 keeps stores in order, and loads too. For those the call itself is the
// barrier: the compiler moves no memory access across it.

TEXT ·storeRelease(SB), NOSPLIT, $0-12
	MOVQ p+0(FP), AX
	MOVL v+8(FP), BX
	MOVL BX, (AX)
	RET

TEXT ·MemoryBarrier(SB), NOSPLIT, $0-0
	RET

TEXT ·storeMMIO(SB), NOSPLIT, $0-16
	MOVQ reg+0(FP), AX
	MOVQ v+8(FP), BX
	SFENCE
	MOVQ BX, (AX)
	SFENCE
	RET

TEXT ·storeMMIO32(SB), NOSPLIT, $0-12
	MOVQ reg+0(FP), AX
	MOVL v+8(FP), BX
	SFENCE
	MOVL BX, (AX)
	SFENCE
	RET

TEXT ·orderDeviceStores(SB), NOSPLIT, $0-0
	RET

TEXT ·orderDeviceLoads(SB), NOSPLIT, $0-0
	LFENCE
	RET
