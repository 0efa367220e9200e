"""A job that learns 60 digits by heart, a third of them under a wrong label."""

from node.testnet.demo import JOB_FILE
from tests.markets import write_job

DIGITS = JOB_FILE.with_name("digits.csv")


def write_overfitting(folder, **train):
    settings = {"steps": 300, "round_steps": 5, "batch_size": 30, "schedule": "constant"}
    path = write_job(folder, **settings | {"warmup_steps": 0} | train)
    header, *rows = DIGITS.read_text().splitlines()
    noisy = (row if n % 3 else row[:-1] + str(n * 7 // 3 % 10) for n, row in enumerate(rows[:60]))
    (folder / "train.csv").write_text("\n".join((header, *noisy)))
    (folder / "eval.csv").write_text("\n".join((header, *rows[60:120])))
    path.write_text(path.read_text().replace(f'"{DIGITS}"', '"train.csv"\neval = "eval.csv"'))
    return path
