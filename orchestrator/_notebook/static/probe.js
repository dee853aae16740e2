// Tells the kernel that this front end can run our widgets. It is never displayed.

export default {
  initialize({ model }) {
    model.send({ type: "loaded" });
  },
};
