"""The figures that the paper and its supplement print (Jiang et al., ACM MM 2024). None is ours."""

from ml_collections import ConfigDict

from caem_jax.report.runs import parts_off

FEATURES = "the paper's"
_DR = [(split, f"dR@1,IoU={iou}") for iou in (0.3, 0.5, 0.7) for split in ("test_iid", "test_ood")]
_R = [(split, f"R@1,IoU={iou}") for iou in (0.5, 0.7) for split in ("test_iid", "test_ood")]
_R_CG = [(split, f"R@1,IoU={iou}") for iou in (0.5, 0.7) for split in ("test_trivial", "novel_word")]

# Each row is (method, columns, values).
_ROWS: dict[str, list[tuple[str, list[tuple[str, str]], tuple[float, ...]]]] = {
    "charades_cd": [
        ("CAEM", _DR + _R, (70.22, 60.57, 63.38, 48.72, 43.76, 26.36, 68.53, 54.42, 46.17, 28.29)),
        ("CAEM, no TCA / CAF", _DR, (67.60, 56.20, 58.95, 44.37, 41.85, 23.99)),
        ("CAEM, no CAF / L_cl / L_mlm", _DR, (67.04, 59.32, 58.86, 48.00, 41.55, 27.47)),
        ("CAEM, no CAF", _DR, (68.56, 58.69, 61.34, 46.34, 42.18, 26.12)),
        ("CAEM, no L_cl / L_mlm", _DR, (69.56, 59.80, 62.28, 48.01, 41.81, 26.04)),
        ("CAEM, no L_cl / L_mlm / L_rlm", _DR, (67.27, 57.78, 57.64, 45.37, 39.18, 25.69)),
        ("CAEM, no L_cl", _DR, (70.12, 59.16, 62.91, 46.41, 41.49, 26.25)),
        ("CAEM, no L_mlm", _DR, (68.19, 60.24, 59.94, 48.22, 42.32, 26.22)),
        ("2D-TAN, no TCA / CAF", _DR[2:], (46.48, 30.77, 28.76, 13.73)),
        ("VSLNet, no TCA / CAF", _DR[2:] + _R[1::2], (47.60, 32.72, 29.88, 19.61, 43.08, 22.52)),
        ("VSLNet", _R[1::2], (49.21, 29.10)),
    ],
    "anet_cd": [
        ("CAEM", _DR + _R, (54.16, 38.35, 46.07, 26.42, 33.92, 14.80, 51.55, 28.98, 36.36, 15.54)),
        ("CAEM, no TCA / CAF", _DR, (53.36, 37.20, 44.97, 25.16, 33.08, 14.24)),
        ("CAEM, no CAF / L_cl / L_mlm", _DR, (52.73, 36.00, 44.46, 24.37, 32.09, 13.92)),
        ("CAEM, no CAF", _DR, (52.60, 36.75, 43.83, 25.23, 32.30, 14.26)),
        ("CAEM, no L_cl / L_mlm", _DR, (53.02, 36.87, 44.88, 25.27, 32.75, 14.34)),
        ("CAEM, no L_cl / L_mlm / L_rlm", _DR, (45.37, 29.92, 36.43, 18.06, 24.17, 9.17)),
        ("CAEM, no L_cl", _DR, (54.09, 37.28, 45.48, 25.91, 33.19, 14.68)),
        ("CAEM, no L_mlm", _DR, (53.32, 38.09, 45.46, 25.86, 33.25, 14.60)),
        ("2D-TAN, no TCA / CAF", _DR[2:], (40.87, 18.86, 27.36, 9.77)),
        ("VSLNet, no TCA / CAF", _DR[2:] + _R[1::2], (39.86, 19.57, 26.45, 11.14, 25.40, 13.51)),
        ("VSLNet", _R[1::2], (27.41, 15.04)),
    ],
    "charades_cg": [
        ("CAEM", _R_CG, (62.27, 54.10, 39.44, 35.97)),
        ("2D-TAN, no TCA / CAF", _R_CG, (48.58, 29.36, 26.49, 13.21)),
        ("VSLNet, no TCA / CAF", _R_CG, (45.91, 25.60, 19.80, 10.07)),
    ],
    "anet_cg": [
        ("CAEM", _R_CG, (51.99, 32.52, 34.36, 16.45)),
        ("2D-TAN, no TCA / CAF", _R_CG, (44.50, 23.86, 26.03, 10.37)),
        ("VSLNet, no TCA / CAF", _R_CG, (39.27, 21.68, 23.12, 9.94)),
    ],
}
_NETWORKS = {"matcher": "CAEM", "release": "CAEM", "tan2d": "2D-TAN", "vslnet": "VSLNet"}


def paper_rows(configs: list[ConfigDict]) -> dict[str, dict[tuple[str, str], float]]:
    """For configs of one benchmark: CAEM's row and those of the same methods, by (split, metric)."""
    wanted = {
        "CAEM",
        *(
            ", no ".join(filter(None, (_NETWORKS.get(c.model.backbone, "?"), " / ".join(parts_off(c)))))
            for c in configs
        ),
    }
    rows = _ROWS.get(configs[0].data.benchmark, []) if configs else []
    return {name: dict(zip(columns, values, strict=True)) for name, columns, values in rows if name in wanted}
