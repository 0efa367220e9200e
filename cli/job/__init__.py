import typer

from cli.job import checking, exporting, predicting, reading, running, starting

app = typer.Typer(name="job", help="Train a model, or run a program on many files.")
app.command()(starting.new)
app.command()(checking.check)
app.command()(running.submit)
app.command()(running.fetch)
app.command()(running.resume)
app.command()(running.cancel)
app.command("list")(reading.list_jobs)
app.command()(reading.status)
app.command()(reading.watch)
app.command()(reading.receipt)
app.command()(reading.verify)
app.command()(predicting.predict)
app.command()(exporting.export)
