fn main() {
    let _ = toolgate::Permit {};
}
