"""The rules of the market. They use no clock, socket, database or `await`."""
