// An integer tile with AMX, whose registers are one block deep. 0 to 3 hold the sums, 4 and 5 the
// rows, and 6 and 7 the panel. While they work on a block, the vector units scale the one before.
#pragma once

static void multiply_integers_with_amx(const Plan *plan, int64_t rows, int64_t row, int64_t index,
                                       Panel panel) {
    const int8_t *x = (const int8_t *)tile_at(plan, row);
    const Header *headers = headers_of(plan, row, rows);
    const int64_t blocks = plan->inputs / BLOCK;
    _Alignas(64) ivec sums[INTEGER_ROWS][2];
    _Alignas(64) vec totals[INTEGER_ROWS][2] = {0};
    for (int64_t block = 0; block <= blocks; block++) {
        if (block < blocks) {
            const uvec *w = panel.weights + block * BLOCK_VECTORS;
            AMX_ZERO(0); AMX_ZERO(1); AMX_ZERO(2); AMX_ZERO(3);
            AMX_LOAD(4, x + block * rows * BLOCK, BLOCK);
            AMX_LOAD(6, w, PANEL * 4);
            AMX_ADD_BYTES(0, 4, 6);
            AMX_LOAD(7, w + 1, PANEL * 4);
            AMX_ADD_BYTES(1, 4, 7);
            if (rows > AMX_ROWS) {
                AMX_LOAD(5, x + (block * rows + AMX_ROWS) * BLOCK, BLOCK);
                AMX_ADD_BYTES(2, 5, 6);
                AMX_ADD_BYTES(3, 5, 7);
            }
            fetch_ahead(&panel);
        }
        for (int64_t r = 0; block && r < rows; r++) {
            const Header header = headers[(block - 1) * rows + r];
            UNROLLED for (int v = 0; v < 2; v++) {
                vec scales = load(panel.scales + (block - 1) * PANEL + v * LANES);
                ivec sum = sums[r][v] + header.start;
                totals[r][v] = add_block(totals[r][v], sum, scales, header.scale);
            }
        }
        if (block < blocks) {
            AMX_STORE(0, &sums[0][0], sizeof *sums);
            AMX_STORE(1, &sums[0][1], sizeof *sums);
            AMX_STORE(2, &sums[AMX_ROWS][0], sizeof *sums);
            AMX_STORE(3, &sums[AMX_ROWS][1], sizeof *sums);
        }
    }
    finish(&plan->call, *totals, rows, 1, row, index);
}
