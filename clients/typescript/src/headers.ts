/** Converts headers from the object that KafkaJS and Node's HTTP server use to a list. */

/** A header's name and value. A Kafka header can have no value. */
export type Header = readonly [name: string, value: Buffer | null];

type HeaderValue = Buffer | string | null | undefined;

/** Headers by name. A header that occurs several times has an array of values. */
export type HeaderObject = Readonly<Record<string, HeaderValue | readonly HeaderValue[]>>;

export function listHeaders(headers: HeaderObject = {}): Header[] {
  const list: Header[] = [];
  for (const [name, values] of Object.entries(headers)) {
    for (const value of Array.isArray(values) ? values : [values]) {
      // Other types are left out, because KafkaJS adds an inherited function to a header named `constructor`.
      if (typeof value === "string") {
        list.push([name, Buffer.from(value)]);
      } else if (value === null || Buffer.isBuffer(value)) {
        list.push([name, value]);
      }
    }
  }
  return list;
}

/** Compares a header's name with a lowercase one, and ignores the case of ASCII letters only. */
export function isNamed(name: string, lowercase: string): boolean {
  if (name.length !== lowercase.length) {
    return false;
  }
  return name === lowercase || name.replace(/[A-Z]/g, (letter) => letter.toLowerCase()) === lowercase;
}

/** Returns the values of the headers with this name, in any case. Empty values are left out. */
export function valuesOf(headers: readonly Header[], lowercase: string): Buffer[] {
  const values: Buffer[] = [];
  for (const [name, value] of headers) {
    if (value?.length && isNamed(name, lowercase)) {
      values.push(value);
    }
  }
  return values;
}
