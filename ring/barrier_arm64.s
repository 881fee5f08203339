#include "textflag.h"

// Barrier options, from the Arm architecture manual.
#define OSHLD $0x1
#define OSHST $0x2
#define ISH   $0xb
#define ST    $0xe

TEXT ·storeRelease(SB), NOSPLIT, $0-12
	MOVD  p+0(FP), R0
	MOVWU v+8(FP), R1
	DMB   OSHST
	STLRW R1, (R0)
	RET

TEXT ·MemoryBarrier(SB), NOSPLIT, $0-0
	DMB ISH
	RET

TEXT ·storeMMIO(SB), NOSPLIT, $0-16
	MOVD reg+0(FP), R0
	MOVD v+8(FP), R1
	DSB  ST
	MOVD R1, (R0)
	DSB  ST
	RET

TEXT ·storeMMIO32(SB), NOSPLIT, $0-12
	MOVD  reg+0(FP), R0
	MOVWU v+8(FP), R1
	DSB   ST
	MOVW  R1, (R0)
	DSB   ST
	RET

TEXT ·orderDeviceStores(SB), NOSPLIT, $0-0
	DMB OSHST
	RET

TEXT ·orderDeviceLoads(SB), NOSPLIT, $0-0
	DMB OSHLD
	RET
