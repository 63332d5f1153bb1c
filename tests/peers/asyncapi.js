// Validates an AsyncAPI document with @asyncapi/parser, and prints the addresses of its channels.
// Usage: node asyncapi.js FILE. It exits with 1 if the parser reports an error.
const { Parser } = require("@asyncapi/parser");

new Parser().parse(require("node:fs").readFileSync(process.argv[2], "utf8")).then(({ document, diagnostics }) => {
  const errors = diagnostics.filter((one) => one.severity === 0);
  if (errors.length > 0 || !document) {
    console.error(errors);
    process.exit(1);
  }
  console.log(
    document
      .channels()
      .all()
      .map((channel) => channel.address())
      .join(" "),
  );
});
