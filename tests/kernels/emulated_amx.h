// AMX's integer instructions in plain C, as Intel's manual defines them, for whole registers.
#include <stdint.h>
#include <string.h>

#define INTEGER_AMX 1
static _Thread_local union { int32_t sums[16][16]; uint8_t bytes[16][64]; } tmm[8];

#define amx_shape(shapes) (void)(shapes)
#define AMX_ZERO(which) memset(&tmm[which], 0, sizeof *tmm)
#define AMX_LOAD(which, from, stride) \
    for (int m = 0; m < 16; m++) memcpy(tmm[which].bytes[m], (char *)(from) + m * (stride), 64)
#define AMX_STORE(which, to, stride) \
    for (int m = 0; m < 16; m++) memcpy((char *)(to) + m * (stride), tmm[which].bytes[m], 64)
#define AMX_ADD_BYTES(to, left, right)                                  \
    for (int m = 0; m < 16; m++)                                        \
        for (int n = 0; n < 16; n++)                                    \
            for (int k = 0; k < 64; k++)                                \
                tmm[to].sums[m][n] +=                                   \
                    (int8_t)tmm[left].bytes[m][k] * tmm[right].bytes[k / 4][4 * n + k % 4]
