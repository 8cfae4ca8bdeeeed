// Stands for @tensorflow/tfjs-core in the GPU backends' files, which must use the copy in disco.js.
module.exports = globalThis._discoCore;
